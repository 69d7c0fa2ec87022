"""Writes a plan in the form that the shim reads."""

import errno
import os
from collections.abc import Iterable
from ctypes import sizeof

from bpfsee.errors import UsageError
from bpfsee.faults import catalog, layout
from bpfsee.faults.layout import Option, State
from bpfsee.faults.plan import FaultPlan, Rule
from bpfsee.processes.selection import ProcessFilter


def write_plan(
    fd: int, plan: FaultPlan, processes: ProcessFilter, options: Option, log_capacity: int
) -> list[Rule]:
    """Returns the rules, in the order in which the file has them."""
    groups, rules = _grouped(plan.rules)
    quirks = list(catalog.QUIRKS)
    header = layout.Plan(
        size=sizeof(State),
        seed=plan.seed,
        short_chance=round(plan.rate * layout.ALWAYS),
        log_capacity=log_capacity,
        watched=_bits(_watched(plan, options)),
        shortened=_bits(plan.shortened),
        quirks=sum({1 << quirks.index(quirk) for quirk in plan.quirks}),
        options=options | (Option.ALL_FDS if plan.all_fds else 0),
        groups=len(groups),
        parent=os.getpid(),
    )
    fixed = bytes(header)[: layout.Plan.paths.offset]
    lists = (_path_globs(plan.paths), processes.include, processes.exclude)
    os.pwrite(fd, fixed + b"".join(map(_glob_list, lists)), 0)
    os.pwrite(fd, b"".join(map(bytes, groups)), State.groups.offset)
    os.pwrite(fd, b"".join(map(_packed, rules)), State.rules.offset)
    return rules


def _grouped(rules: tuple[Rule, ...]) -> tuple[list[layout.Group], list[Rule]]:
    by_place: dict[tuple[str, int | None], list[Rule]] = {}
    for rule in rules:
        by_place.setdefault((rule.function, rule.site), []).append(rule)
    if len(by_place) > layout.MAX_GROUPS or len(rules) > layout.MAX_RULES:
        raise UsageError(
            f"too many faults: the limits are {layout.MAX_RULES} rules "
            f"at {layout.MAX_GROUPS} sites."
        )
    groups = []
    in_order: list[Rule] = []
    for (function, site), members in by_place.items():
        groups.append(
            layout.Group(
                site=site or 0,
                last=max(rule.last for rule in members),
                function=catalog.NAMES.index(function),
                first_rule=len(in_order),
                rules=len(members),
            )
        )
        in_order += members
    return groups, in_order


def _watched(plan: FaultPlan, options: Option) -> Iterable[str]:
    if Option.FIND_OUTPUT in options:
        return {*plan.watched, *catalog.WRITES, *catalog.COPIES, "fwrite", "malloc"}
    return catalog.FAILABLE if Option.SURVEY in options else plan.watched


def _packed(rule: Rule) -> bytes:
    error = getattr(errno, rule.errno) if rule.errno else 0
    chance = round(rule.rate * layout.ALWAYS)
    return bytes(layout.Rule(rule.first, rule.last, chance, error, rule.size))


def _bits(functions: Iterable[str]) -> int:
    return sum(1 << catalog.NAMES.index(name) for name in functions)


def _path_globs(globs: Iterable[str]) -> list[str]:
    """The shim sees a descriptor's file by its absolute name, with links resolved."""
    spellings = []
    for glob in globs:
        spellings.append(glob)
        if not glob.startswith("*") and ("/" in glob or os.path.islink(glob)):
            folder = os.getcwd().translate({ord(special): f"[{special}]" for special in "*?["})
            spellings += [os.path.normpath(os.path.join(folder, glob)), os.path.realpath(glob)]
    return list(dict.fromkeys(spellings))


def _glob_list(globs: Iterable[str]) -> bytes:
    packed = b"".join(os.fsencode(glob) + b"\0" for glob in globs if glob)
    if len(packed) >= layout.GLOBS_SIZE:
        raise UsageError(f"the globs of one option may have {layout.GLOBS_SIZE} bytes in all.")
    return packed.ljust(layout.GLOBS_SIZE, b"\0")
