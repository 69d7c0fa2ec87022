"""Writes a plan in the form that the shim reads."""

import errno
import os
from collections.abc import Iterable
from ctypes import Structure, sizeof

from bpfsee.errors import UsageError
from bpfsee.faults import catalog, layout
from bpfsee.faults.layout import NUMBERS, Option, State
from bpfsee.faults.plan import FaultPlan, Rule
from bpfsee.linux import SYSCALLS
from bpfsee.processes.selection import ProcessFilter


def function_names(plan: FaultPlan) -> tuple[str, ...]:
    """Returns the names of the functions, at their numbers in this plan."""
    if len(plan.named_calls) > NUMBERS["MAX_NAMED"]:
        raise UsageError(f"--fail can name up to {NUMBERS['MAX_NAMED']} system calls in one run.")
    return (*layout.FUNCTIONS, *plan.named_calls)


def write_plan(
    fd: int, plan: FaultPlan, processes: ProcessFilter, options: int, log_capacity: int
) -> list[Rule]:
    """Returns the rules, in the order in which the file has them."""
    names = function_names(plan)
    groups, rules = _grouped(plan.rules, names)
    watched = _watched(plan, options)
    header = layout.Plan(
        size=sizeof(State),
        seed=plan.seed,
        short_chance=round(plan.rate * NUMBERS["ALWAYS"]),
        log_capacity=log_capacity,
        watched=tuple(name in watched for name in names),
        shortened=sum(1 << names.index(name) for name in plan.shortened),
        quirks=sum({layout.QUIRKS[quirk] for quirk in plan.quirks}),
        options=options | (Option.ALL_FDS if plan.all_fds else 0),
        groups=len(groups),
        named_count=len(plan.named_calls),
        named=tuple(SYSCALLS[name] for name in plan.named_calls),
        parent=os.getpid(),
    )
    fixed = bytes(header)[: layout.Plan.paths.offset]
    lists = (_path_globs(plan.paths), processes.include, processes.exclude)
    os.pwrite(fd, fixed + b"".join(map(_glob_list, lists)), 0)
    os.pwrite(fd, b"".join(map(bytes, groups)), State.groups.offset)
    os.pwrite(fd, b"".join(map(_packed, rules)), State.rules.offset)
    return rules


def _grouped(rules: tuple[Rule, ...], names: tuple[str, ...]) -> tuple[list[Structure], list[Rule]]:
    by_place: dict[tuple[str, int | None], list[Rule]] = {}
    for rule in rules:
        by_place.setdefault((rule.function, rule.site), []).append(rule)
    if len(by_place) > NUMBERS["MAX_GROUPS"] or len(rules) > NUMBERS["MAX_RULES"]:
        raise UsageError(
            f"too many faults: the limits are {NUMBERS['MAX_RULES']} rules "
            f"at {NUMBERS['MAX_GROUPS']} sites."
        )
    groups = []
    in_order: list[Rule] = []
    for (function, site), members in by_place.items():
        groups.append(
            layout.Group(
                site=site or 0,
                last=max(rule.last for rule in members),
                function=names.index(function),
                first_rule=len(in_order),
                rules=len(members),
            )
        )
        in_order += members
    return groups, in_order


def _watched(plan: FaultPlan, options: int) -> set[str]:
    watched = set(catalog.FAILABLE if options & Option.SURVEY else plan.watched)
    if options & Option.FIND_OUTPUT:
        watched |= {*catalog.WRITES, *catalog.COPIES, "fwrite", "malloc"}
    uses_descriptors = watched.difference(
        catalog.ALLOCATORS, plan.named_calls, *catalog.QUIRKS.values()
    )
    return watched | {"bookkeeping"} if uses_descriptors else watched


def _packed(rule: Rule) -> bytes:
    error = getattr(errno, rule.errno) if rule.errno else 0
    chance = round(rule.rate * NUMBERS["ALWAYS"])
    return bytes(layout.Rule(rule.first, rule.last, chance, error, rule.size))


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
    if len(packed) >= NUMBERS["GLOBS_SIZE"]:
        raise UsageError(f"the globs of one option may have {NUMBERS['GLOBS_SIZE']} bytes in all.")
    return packed.ljust(NUMBERS["GLOBS_SIZE"], b"\0")
