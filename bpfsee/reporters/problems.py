"""A result as the list of problems that a CI system shows: the common ground of JUnit and SARIF."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from bpfsee.quoting import safe, shell_line
from bpfsee.reporters import document as doc
from bpfsee.reporters.layouts import gap_text, leak_resources, verdict_of
from bpfsee.reporters.memo import Memo
from bpfsee.reporters.sources import own_line, path_in_project
from bpfsee.reporters.text import brief_name, counted, frame_name, frame_text
from bpfsee.results.common import Frame, Result, Stack
from bpfsee.results.hunt import HuntResult
from bpfsee.results.leaks import LEAKED, BadFree, LeakSite, LeaksResult, Resource
from bpfsee.results.toolchain import is_own
from bpfsee.wording import bytes_in_blocks

Row = TypeVar("Row", bound=LeakSite | BadFree | Resource)

MOST_LISTED = 1000  # a CI system refuses a file with many more
RULES = {
    "lost": "Nothing points to these heap blocks any more.",
    "indirect": "Only lost blocks point to these heap blocks.",
    "double-free": "A heap block is freed twice.",
    "invalid-free": "An address is freed at which no live block begins.",
    "mismatched-free": "A block is freed by another family of functions than made it.",
    "descriptor": "Descriptors are opened and never closed.",
    "mapping": "Mappings are made and never unmapped.",
    "thread": "Threads end, and are neither joined nor detached.",
    "crash": "The program crashes when a call fails or comes out short.",
    "hang": "The program hangs when a call fails or comes out short.",
    "wrong-output": "The program gives a wrong result, yet reports success.",
    "leak": "The program loses heap blocks when a call fails.",
    "abort": "The program aborts when a call fails, which it may choose to do.",
    "more": "There are more problems than were listed.",
    "incomplete": "Not everything was checked, so there may be more.",
}


@dataclass(kw_only=True)
class Problem:
    rule: str  # a key of RULES
    message: str
    stack: Stack = ()
    fails: bool = True  # it fails the gate
    other_stacks: dict[str, Stack] = field(default_factory=dict)  # by title; some may be empty
    replay: str = ""
    cause: str = ""  # tells it from other problems with this rule and stack

    def line(self, root: Path) -> Frame | None:
        return own_line(self.stack, root)

    def own_frame(self) -> Frame | None:
        return next(filter(is_own, self.stack), None)

    def where(self, root: Path) -> str:
        """The user's function and line, or as much of them as is known."""
        frame = self.line(root) or self.own_frame()
        if frame is None:
            return ""
        file = path_in_project(frame, root) or frame.file
        place = f" ({file}:{frame.line})" if file and frame.line else ""
        return brief_name(frame_name(frame)) + place

    def fingerprint(self) -> str:
        """Stays the same when lines move, so that a CI system knows an old problem again."""
        names = [frame.function or frame.module for frame in self.stack if is_own(frame)]
        return hashlib.sha256(ascii((self.rule, self.cause, names)).encode()).hexdigest()[:32]


def problems_of(result: Result, most: int | None = None) -> list[Problem]:
    """The worst first. What wasn't checked is a problem too, so that it can't pass for clean.

    Those past `most` are summed up in one.
    """
    if isinstance(result, LeaksResult):
        problems = [*_bad_frees(result), *_leaks(result), *_resources(result)]
        is_checked = result.is_covered and not result.totals.unknown.blocks
        is_gated = not result.passes
    elif isinstance(result, HuntResult):
        problems = list(_findings(result))
        is_checked = result.is_covered and result.steady
        is_gated = result.stopped in ("error", "interrupt")
    else:
        return []
    problems.sort(key=lambda problem: not problem.fails)
    if most and (rest := problems[most:]):
        message = f"{counted(len(rest), 'more problem')} left out (--top 0 lists all)"
        problems[most:] = [replace(rest[0], rule="more", message=message, replay="", cause="")]
    if not is_checked or (is_gated and not any(problem.fails for problem in problems)):
        gaps = map(gap_text, result.gaps)
        message = " ".join((f"{verdict_of(result).text}.", *gaps))
        problems.append(Problem(rule="incomplete", message=message, fails=is_gated))
    return problems


def _grouped(rows: Iterable[Row], kind: Callable[[Row], str]) -> list[list[Row]]:
    """Puts the user's own rows together that have one program and kind, and read the same."""
    groups: defaultdict[Hashable, list[Row]] = defaultdict(list)
    texts = Memo(frame_text)
    for row in rows:
        if not row.distribution:
            key = (kind(row), row.exe, *map(texts.__getitem__, row.stack))
            groups[key].append(row)
    return list(groups.values())


def _in_program(rule: str, what: str, row: LeakSite | BadFree | Resource) -> Problem:
    program = posixpath.basename(row.exe)
    return Problem(rule=rule, message=f"{what} in {program}", stack=row.stack, cause=program)


def _leaks(result: LeaksResult) -> Iterator[Problem]:
    leaked = (site for site in result.sites if site.state in LEAKED)
    groups = _grouped(leaked, lambda site: site.state)
    for sites in sorted(groups, key=lambda group: (group[0].state != "lost", -_bytes(group))):
        first, blocks = sites[0], sum(site.blocks for site in sites)
        how = "lost" if first.state == "lost" else "indirectly lost"
        amount = bytes_in_blocks(_bytes(sites), blocks)
        yield _in_program(first.state, f"{amount} {how}", first)


def _bad_frees(result: LeaksResult) -> Iterator[Problem]:
    for rows in _grouped(result.bad_frees, lambda row: row.kind):
        first = rows[0]
        problem = _in_program(f"{first.kind}-free", leak_resources.bad_frees_text(rows), first)
        others = {"first freed at": first.freed, "allocated at": first.allocated}
        yield replace(problem, fails=result.fails_on(first), other_stacks=others)


def _resources(result: LeaksResult) -> Iterator[Problem]:
    for rows in _grouped(leak_resources.listed(result, doc.View()), lambda row: row.kind):
        first = rows[0]
        problem = _in_program(first.kind, f"{leak_resources.resources_text(rows)} left", first)
        yield replace(problem, fails=result.fails_on(first))


def _bytes(sites: list[LeakSite]) -> int:
    return sum(site.bytes for site in sites)


def _findings(result: HuntResult) -> Iterator[Problem]:
    for finding in result.findings:
        yield Problem(
            rule=finding.outcome,
            message=f"{finding.outcome}, when {finding.fault}: {finding.detail}",
            stack=finding.stack,
            fails=finding.outcome != "abort",
            other_stacks={"allocated at": finding.leaked_at, "ended at": finding.crash_stack},
            replay=shell_line(["bpfsee", *finding.replay]),
            cause=f"{finding.function} {finding.errno}",
        )


def as_text(problem: Problem) -> str:
    """The problem with its stacks and its replay, as the table shows one."""
    from bpfsee.reporters.terminal import Terminal

    if not problem.stack and not problem.replay:
        return safe(problem.message)
    blocks: list[doc.Block] = [doc.Trace(problem.message, problem.stack, tone="bad")]
    blocks += (doc.Trace(title, stack) for title, stack in problem.other_stacks.items() if stack)
    if problem.replay:
        blocks += (doc.Heading("To repeat it"), doc.Verbatim(problem.replay))
    return Terminal(None, False).render(blocks).decode()
