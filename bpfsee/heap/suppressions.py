"""Suppression files of LeakSanitizer and of valgrind."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from bpfsee.binaries.names import plain_symbol
from bpfsee.errors import UsageError
from bpfsee.results.common import Frame, Stack
from bpfsee.results.leaks import LeakSite, State, SuppressionHits

MAX_FILE_BYTES = 64 << 20

_KINDS: dict[str, set[State]] = {
    "definite": {"lost"},
    "indirect": {"indirect"},
    "possible": {"possible"},
    "reachable": {"reachable"},
    "all": {"lost", "indirect", "possible", "reachable"},
    "none": set(),
}
_LEAKS = _KINDS["all"] - {"reachable"}
_VALGRIND_MESSAGE = re.compile(r"(==|--|\*\*)[\d:. ]+\1")
_VALGRIND_PLACEHOLDER = "<insert_a_suppression_name_here>"
_SANITIZER_RULE = re.compile(r"([a-z][\w-]*)\s*:\s*(.*)")
_ANY_FRAMES = None

_Lines = Iterator[tuple[int, str]]
_FrameTest = Callable[[Frame], bool]


class Rule(Protocol):
    name: str
    states: set[State]
    clues: list[str]  # texts that any matching stack contains

    def matches(self, stack: Stack) -> bool: ...


@dataclass
class _SanitizerRule:
    name: str
    states: set[State]
    clues: list[str]
    pattern: "_Glob"

    def matches(self, stack: Stack) -> bool:
        return any(
            text and self.pattern.matches(text)
            for frame in stack
            for text in (frame.function, frame.file, frame.module_path or frame.module)
        )


@dataclass
class _ValgrindRule:
    name: str
    states: set[State]
    clues: list[str]
    tests: list[_FrameTest | None]

    def matches(self, stack: Stack) -> bool:
        return any(map(self._matches_from_top, _as_valgrind_sees(stack)))

    def _matches_from_top(self, stack: Stack) -> bool:
        depths: Sequence[int] = [0]
        for test in self.tests:
            if test is _ANY_FRAMES:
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


class _Glob:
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


def load(paths: Iterable[str]) -> list[Rule]:
    return [rule for path in paths for rule in _parse(_read(path), path)]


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


def _clue(line: str) -> str:
    """The longest plain run of a valgrind frame, unless ours may be spelt otherwise."""
    pattern = line.partition(":")[2].strip()
    if any(word in pattern for word in ("vgpreload", "UnknownInlinedFun", "below main", "_Zn")):
        return ""
    return max(re.split(r"[*?]", re.split(r"[<:]", _in_our_spelling(pattern))[0]), key=len)


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read suppressions from {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit for suppressions.")
    if b"\0" in data:
        raise UsageError(f"{path} is not UTF-8 text. Save the suppressions as UTF-8.")
    return data.decode(errors="replace")


def _parse(text: str, path: str) -> Iterator[Rule]:
    # Files that were joined with `cat` have byte-order marks in the middle too.
    stripped = (line.strip() for line in re.split(r"\r\n?|\n", text.replace("\ufeff", "")))
    lines = (
        (number, line)
        for number, line in enumerate(stripped, 1)
        if line and not line.startswith("#") and not _VALGRIND_MESSAGE.match(line)
    )
    for number, line in lines:
        sanitizer_rule = _SANITIZER_RULE.fullmatch(line)
        if line == "{":
            yield from _parse_entry(lines, path, number)
        elif not sanitizer_rule or not sanitizer_rule[2]:
            raise _bad_line(path, number, "`leak:PATTERN` or `{`", line)
        elif sanitizer_rule[1] == "leak":
            pattern = re.sub(r"\s+#.*", "", sanitizer_rule[2])
            whole = pattern[1:] if pattern.startswith("^") else f"*{pattern}"
            whole = whole[:-1] if whole.endswith("$") else f"{whole}*"
            glob = _Glob(whole, question_marks=False)
            yield _SanitizerRule(f"leak:{pattern}", _LEAKS, whole.split("*"), glob)


def _parse_entry(lines: _Lines, path: str, opened_at: int) -> Iterator[Rule]:
    body = []
    for number, line in lines:
        if line in ("{", "}"):
            break
        body.append((number, line))
    else:
        line = ""
    if line != "}":
        raise UsageError(f"{path}:{opened_at}: this entry has no closing `}}`.")
    if len(body) < 3:
        raise UsageError(f"{path}:{opened_at}: an entry needs a name, a kind and a frame.")
    (_, name), (number, kind), *frames = body
    tools, colon, error = kind.partition(":")
    if not colon:
        raise _bad_line(path, number, "a kind, such as `Memcheck:Leak`", kind)
    if error.strip() != "Leak" or "Memcheck" not in map(str.strip, tools.split(",")):
        return
    states = _KINDS["all"]
    if frames[0][1].startswith("match-leak-kinds:"):
        number, line = frames.pop(0)
        kinds = line.partition(":")[2].replace(",", " ").split()
        if not kinds or not frames or not _KINDS.keys() >= set(kinds):
            raise _bad_line(path, number, f"some of {', '.join(_KINDS)}, and then frames", line)
        states = {state for kind in kinds for state in _KINDS[kind]}
    yield _ValgrindRule(
        f"{path}:{opened_at}" if name == _VALGRIND_PLACEHOLDER else name,
        states,
        [_clue(line) for _, line in reversed(frames)],
        [_frame_test(path, number, line) for number, line in frames],
    )


def _frame_test(path: str, number: int, line: str) -> _FrameTest | None:
    if line == "...":
        return _ANY_FRAMES
    kind, _, pattern = (part.strip() for part in line.partition(":"))
    line_number = None
    if kind == "src" and (match := re.fullmatch(r"(.*):(\d{1,9})", pattern)):
        pattern, line_number = match[1], int(match[2])
    if kind == "fun":
        return _function_test(pattern)
    glob = _Glob(pattern, question_marks=True).matches
    if kind == "obj":
        if "vgpreload" in pattern:  # where valgrind's own allocator is, in place of the real one
            return lambda frame: True
        return lambda frame: glob(frame.module_path or frame.module or "???")
    if kind == "src":
        return lambda frame: (
            line_number in (None, frame.line)
            and any(map(glob, [file := frame.file or "???", file.rpartition("/")[2]]))
        )
    raise _bad_line(path, number, "`fun:`, `obj:`, `src:` or `...`", line)


def _function_test(pattern: str) -> _FrameTest:
    if pattern == "UnknownInlinedFun":
        return lambda frame: frame.inlined
    if pattern == "(below main)":
        pattern = "__libc_start_*"
    glob = _Glob(_in_our_spelling(pattern), question_marks=True).matches
    # It names inlined C++ as the source does: no scope, and template arguments as gcc spells them.
    short_name = re.compile(rf"(^|[ :]){re.escape(pattern.partition('<')[0])}[<(\[]")
    return lambda frame: bool(
        any(glob(name or "???") for name in (frame.symbol or frame.function, frame.function))
        or (frame.inlined and short_name.search(f"{frame.function}("))
    )


def _in_our_spelling(pattern: str) -> str:
    """Frames have no versions or clone suffixes, and any alias of a constructor."""
    pattern = plain_symbol(pattern.partition("@")[0])
    return re.sub(r"(?<=[CD])[12](?=[BEI])", "?", pattern) if "_Z" in pattern else pattern


def _bad_line(path: str, number: int, expected: str, line: str) -> UsageError:
    return UsageError(f"{path}:{number}: expected {expected}, but found {line[:60]!r}.")
