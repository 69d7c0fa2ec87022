"""Seeded mixes of short I/O, and how a failing one is shrunk."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from bpfsee.faults.layout import NUMBERS
from bpfsee.faults.plan import MAX_CUT, Rule
from bpfsee.faults.state import Site
from bpfsee.hunt.trials import Trial

MAX_CUTS = 2048  # in one mix, which bounds how much slower it makes the program
_CUTS_PER_SITE = 48
_MAX_SHRINK_RUNS = 300

Item = TypeVar("Item")


def mix(sites: Sequence[Site], seed: int, number: int) -> list[Rule]:
    """A rule for each cut. Mix 0 cuts every call to one byte."""
    dice = random.Random(f"{seed}/{number}")
    chosen = dice.sample(range(len(sites)), min(len(sites), NUMBERS["MAX_GROUPS"]))
    if number % 2 == 0 and number:  # one site's cuts can hide what another's would show
        del chosen[dice.randint(1, len(chosen)) :]
    share = MAX_CUTS // len(chosen)
    cuts = []
    for site in (sites[index] for index in sorted(chosen)):
        if number == 0:
            cuts += [_cut(site, turn, 1) for turn in range(1, share + 1)]
            continue
        first = dice.choice((1, dice.randint(1, site.hits)))
        rate = dice.choice((1, 1, 0.5, 0.2))
        widest = max(min(site.largest - 1, MAX_CUT, 2 ** dice.choice((3, 6, 31))), 1)
        for turn in range(first, first + min(share, _CUTS_PER_SITE)):
            if dice.random() < rate:
                cuts.append(_cut(site, turn, round(widest ** dice.random())))
    return cuts


def _cut(site: Site, turn: int, size: int) -> Rule:
    return Rule(site.function, None, size, turn, turn, site=site.id)


def as_trial(cuts: Iterable[Rule]) -> Trial:
    """Equal cuts of successive calls become one rule."""
    rules: list[Rule] = []
    for cut in cuts:
        if rules and replace(rules[-1], first=cut.first, last=rules[-1].last + 1) == cut:
            rules[-1] = replace(rules[-1], last=cut.last)
        else:
            rules.append(cut)
    return Trial(tuple(rules))


def shrink(items: list[Item], still_fails: Callable[[list[Item]], bool]) -> list[Item]:
    """Drops ever smaller stretches, from the end, until no single item can go."""
    runs, width = 0, len(items) // 2
    while width and runs < _MAX_SHRINK_RUNS:
        before, end = len(items), len(items)
        while end > 0 and runs < _MAX_SHRINK_RUNS:
            start = max(end - width, 0)
            if rest := items[:start] + items[end:]:
                runs += 1
                items = rest if still_fails(rest) else items
            end = start
        width = min(width // 2, len(items) // 2) or int(1 < len(items) < before or width > 1)
    return items
