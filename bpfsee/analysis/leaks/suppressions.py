"""Matches leaks against the rules of LeakSanitizer and of valgrind."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from bpfsee.results.common import Frame, Stack
from bpfsee.results.leaks import LeakSite, State, SuppressionHits

ANY_FRAMES = None

FrameTest = Callable[[Frame], bool]


class Rule(Protocol):
    name: str
    states: set[State]
    clues: list[str]  # texts that any matching stack contains

    def matches(self, stack: Stack) -> bool: ...


@dataclass
class SanitizerRule:
    name: str
    states: set[State]
    clues: list[str]
    pattern: "Glob"

    def matches(self, stack: Stack) -> bool:
        return any(
            text and self.pattern.matches(text)
            for frame in stack
            for text in (frame.function, frame.file, frame.module_path or frame.module)
        )


@dataclass
class ValgrindRule:
    name: str
    states: set[State]
    clues: list[str]
    tests: list[FrameTest | None]

    def matches(self, stack: Stack) -> bool:
        return any(map(self._matches_from_top, _as_valgrind_sees(stack)))

    def _matches_from_top(self, stack: Stack) -> bool:
        depths: Sequence[int] = [0]
        for test in self.tests:
            if test is ANY_FRAMES:
                depths = range(depths[0], len(stack) + 1)
            else:
                depths = [at + 1 for at in _with_inlined_skipped(depths, stack) if test(stack[at])]
            if not depths:
                return False
        return True


def _with_inlined_skipped(depths: Sequence[int], stack: Stack) -> Iterator[int]:
    """An entry lacks the inlined frames if it was made without the debug files that we have."""
    starts = set(depths)
    for at in range(depths[0], len(stack)):
        if at in starts or (at - 1 in starts and stack[at - 1].inlined):
            starts.add(at)
            yield at


def _as_valgrind_sees(stack: Stack) -> Iterator[Stack]:
    """Valgrind replaces operator new and its kin, so its stacks start there and not in malloc."""
    yield stack
    for depth, frame in enumerate(stack[1:5], 1):
        if (frame.symbol or frame.function or "").startswith(("_Znw", "_Zna", "operator new")):
            yield stack[depth:]
            if (frame.symbol or "").startswith("_Znw"):  # new[] jumps here and leaves no frame
                yield (Frame(symbol=f"_Zna{(frame.symbol or '')[4:]}"), *stack[depth + 1 :])


class Glob:
    """A whole-text match with `*`. It never backtracks, however many stars there are."""

    def __init__(self, pattern: str, *, question_marks: bool) -> None:
        parts = [re.escape(part) for part in pattern.split("*")]
        parts[0] = rf"\A{parts[0]}"
        parts[-1] += r"\Z"
        self._parts = [part.replace(r"\?", ".") if question_marks else part for part in parts]
        self._known: dict[str, bool] = {}

    def matches(self, text: str) -> bool:
        if text not in self._known:
            self._known[text] = self._search(text)
        return self._known[text]

    def _search(self, text: str) -> bool:
        position = 0
        for part in self._parts:
            match = re.compile(part, re.DOTALL).search(text, position)
            if not match:
                return False
            position = match.end()
        return True


def apply(rules: Sequence[Rule], sites: Sequence[LeakSite]) -> list[SuppressionHits]:
    """Turn matching sites to "suppressed". The first rule that matches gets the hit."""
    hits = [SuppressionHits(rule=rule.name) for rule in rules]

    def suppress(site: LeakSite, hit: SuppressionHits) -> None:
        site.state = "suppressed"
        hit.blocks += site.blocks
        hit.bytes += site.bytes

    # Most rules of a shared file are about other programs, and are ruled out at once.
    everything = _text({frame for site in sites for frame in site.stack}) if rules else ""
    likely = [
        (rule, hit)
        for rule, hit in zip(rules, hits, strict=True)
        if all(clue in everything for clue in rule.clues)
    ]
    if not likely:
        return hits
    owners: dict[tuple[int, str], SuppressionHits] = {}
    for site in sorted(sites, key=lambda site: -site.bytes):
        state = "lost" if site.state == "unknown" else site.state
        text = _text(site.stack)
        for rule, hit in likely:
            may_match = state in rule.states and all(map(text.__contains__, rule.clues))
            if may_match and rule.matches(site.stack):
                suppress(site, hit)
                if state == "lost":
                    owners.setdefault((site.pid, site.exe), hit)
                break
    # Each indirect block hangs from a lost one, so it goes when all those of its process have.
    for site in sites:
        if site.state == "lost":
            owners.pop((site.pid, site.exe), None)
    for site in sites:
        if site.state == "indirect" and (site.pid, site.exe) in owners:
            suppress(site, owners[site.pid, site.exe])
    return hits


def _text(frames: Iterable[Frame]) -> str:
    return "\n".join(
        [f"{f.function} {f.symbol} {f.file} {f.module_path or f.module}" for f in frames]
    )
