"""What to inject, and how that is written on the command line."""

import errno
import os
import re
from dataclasses import dataclass, field

from bpfsee.errors import UsageError
from bpfsee.faults import catalog

MAX_NUMBER = 2**64 - 1
MAX_CUT = 2**31 - 1

_ENDLESS_CALLS = ("exit", "exit_group", "rt_sigreturn")  # These have no result to change.
_SITE = re.compile(r"[0-9a-f]{12}")


@dataclass(frozen=True, slots=True)
class Rule:
    """Fails calls of one function with `errno`, or, if that is None, cuts them to `size` bytes.

    Calls are numbered from 1 in each thread, or, with `site`, at that site in the whole run.
    """

    function: str
    errno: str | None = None
    size: int = 1
    first: int = 1
    last: int = MAX_NUMBER
    rate: float = 1.0
    site: int | None = None

    def arguments(self) -> list[str]:
        parts = [self.function, self.errno or f"size={self.size}"]
        if self.site is not None:
            parts.append(f"site={self.site:012x}")
        if self.first == self.last:
            parts.append(f"nth={self.first}")
        elif (self.first, self.last) != (1, MAX_NUMBER):
            parts.append(f"nth={self.first}-{'' if self.last == MAX_NUMBER else self.last}")
        if self.rate != 1:
            parts.append(f"rate={self.rate!r}")
        return ["--fail" if self.errno else "--cut", ":".join(parts)]


def new_seed() -> int:
    return int.from_bytes(os.urandom(4), "little") % 999_999 + 1


@dataclass(frozen=True, kw_only=True)
class FaultPlan:
    seed: int = field(default_factory=new_seed)
    short: bool | None = None  # by default, only if no other fault is asked for
    rate: float = 1.0  # the share of eligible transfers that are cut
    reads: bool = True
    writes: bool = True
    vectors: bool = True
    all_fds: bool = False
    rules: tuple[Rule, ...] = ()
    quirks: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    stdout_full: bool = False
    replay: bool = False  # give the program the streams that a hunt does
    stdin: str | None = None
    setup: str | None = None
    log: str | None = None
    # "preload" keeps to the shim, and "ptrace" puts the whole command under the supervisor. By
    # default, the supervisor takes just the programs that need it.
    engine: str | None = None

    @property
    def named_calls(self) -> tuple[str, ...]:
        """The system calls that the rules name, beyond the functions of the catalog."""
        return tuple(
            dict.fromkeys(r.function for r in self.rules if r.function not in catalog.NAMES)
        )

    @property
    def has_other_faults(self) -> bool:
        return bool(self.rules or self.quirks or self.stdout_full)

    @property
    def shortened(self) -> frozenset[str]:
        if self.short is False or (self.short is None and self.has_other_faults):
            return frozenset()
        return frozenset(catalog.TRANSFERS).difference(
            () if self.reads else catalog.READS + catalog.COPIES,
            () if self.writes else catalog.WRITES + catalog.COPIES,
            () if self.vectors else catalog.VECTORS,
        )

    @property
    def watched(self) -> frozenset[str]:
        ruled = (rule.function for rule in self.rules)
        return self.shortened.union(ruled, *(catalog.QUIRKS[quirk] for quirk in self.quirks))

    def arguments(self) -> list[str]:
        """The options that give the same faults again."""
        by_chance = self.shortened or self.quirks or any(rule.rate != 1 for rule in self.rules)
        words = ["--seed", str(self.seed)] if by_chance else []
        flags = {
            "--short": self.short and self.has_other_faults,
            "--no-read": not self.reads,
            "--no-write": not self.writes,
            "--no-vector": not self.vectors,
            "--all-fds": self.all_fds,
            "--stdout-full": self.stdout_full,
            "--replay": self.replay,
        }
        words += [flag for flag, given in flags.items() if given]
        values = [
            ("--rate", None if self.rate == 1 else repr(self.rate)),
            *(("--quirk", quirk) for quirk in self.quirks),
            *(("--path", path) for path in self.paths),
            ("--engine", self.engine),
            ("--stdin", self.stdin),
            ("--setup", self.setup),
        ]
        words += [word for option, value in values if value is not None for word in (option, value)]
        return words + [word for rule in self.rules for word in rule.arguments()]


def check_engine(engine: str | None) -> None:
    if engine not in (None, *catalog.ENGINES):
        raise UsageError(f"faults have no engine {engine!r}, only {' and '.join(catalog.ENGINES)}.")


def parse_failure(text: str) -> list[Rule]:
    """FUNCTION[:ERRNO][:nth=N][:rate=P][:site=ID]. `alloc` stands for every allocator."""
    name, *parts = (part.strip() for part in text.split(":"))
    names = catalog.ALLOCATORS if name == "alloc" else (name,)
    errnos = [_errno_name(part, text) for part in parts if "=" not in part]
    if len(errnos) > 1:
        raise UsageError(f"{text!r} names more than one errno. Repeat --fail for each.")
    settings = _settings([part for part in parts if "=" in part], text, ("nth", "rate", "site"))
    functions = [_system_call(each) or _function(each, catalog.FAILABLE) for each in names]
    return [_rule(each.name, errnos[0] if errnos else each.errno, settings) for each in functions]


def parse_cut(text: str) -> Rule:
    """FUNCTION[:size=BYTES][:nth=N][:rate=P][:site=ID]"""
    name, *parts = (part.strip() for part in text.split(":"))
    settings = _settings(parts, text, ("size", "nth", "rate", "site"))
    return _rule(_function(name, catalog.TRANSFERS).name, None, settings)


def parse_rate(text: str) -> float:
    try:
        rate = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        rate = -1
    if not 0 <= rate <= 1:
        raise UsageError(f"the rate {text!r} is not a number from 0 to 1, such as 0.25 or 25%.")
    return rate


def parse_quirk(text: str) -> list[str]:
    """A name, a word that only one name has (`realloc`), or `all`."""
    word = text.strip().lower().replace("_", "-")
    if word == "all":
        return list(catalog.QUIRKS)
    names = [name for name in catalog.QUIRKS if word in (name, *name.split("-"))]
    if len(names) != 1:
        raise UsageError(f"no quirk {text!r}. Choose from {', '.join(catalog.QUIRKS)}, or all.")
    return names


def _system_call(name: str) -> catalog.Function | None:
    from bpfsee.linux import SYSCALLS

    is_other = name in SYSCALLS and name not in (*catalog.BY_NAME, *catalog.NAMES, *_ENDLESS_CALLS)
    return catalog.Function(name, "EPERM") if is_other else None


def _function(name: str, allowed: tuple[str, ...]) -> catalog.Function:
    function = catalog.BY_NAME.get(name)
    if function is None or function.name not in allowed:
        printing = re.search("print|put", name)
        hint = " For printf and its kin, use --fail write or --stdout-full." if printing else ""
        others = ", or name a system call" if allowed is catalog.FAILABLE else ""
        raise UsageError(f"can't fault {name!r}. Choose from {', '.join(allowed)}{others}.{hint}")
    return function


def _errno_name(word: str, text: str) -> str:
    if word.isdecimal() and len(word) < 4 and int(word) in errno.errorcode:
        return errno.errorcode[int(word)]
    if word.upper().startswith("E") and isinstance(getattr(errno, word.upper(), None), int):
        return word.upper()
    raise UsageError(f"{word!r} in {text!r} is not an errno, such as EIO, nor nth=N or rate=P.")


def _settings(parts: list[str], text: str, known: tuple[str, ...]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for key, _, value in (part.partition("=") for part in parts):
        if key not in known or key in settings:
            trouble = "comes twice" if key in settings else f"is not one of {'=, '.join(known)}="
            raise UsageError(f"{key!r} in {text!r} {trouble}.")
        settings[key] = value.strip()
    if "nth" in settings and "rate" in settings:
        raise UsageError(f"{text!r} has both nth= and rate=. Give one of them.")
    return settings


def _rule(function: str, errno_name: str | None, settings: dict[str, str]) -> Rule:
    low, dash, high = settings.get("nth", "1-").partition("-")
    first = _count("nth", low or settings["nth"], 1, MAX_NUMBER)
    last = _count("nth", high, first, MAX_NUMBER) if high else MAX_NUMBER if dash else first
    site = settings.get("site")
    if site is not None and not (_SITE.fullmatch(site) and int(site, 16)):
        raise UsageError(f"site={site!r} is not the 12 hex digits that `bpfsee hunt` prints.")
    size = _count("size", settings.get("size", "1"), 1, MAX_CUT)
    rate = parse_rate(settings.get("rate", "1"))
    return Rule(function, errno_name, size, first, last, rate, int(site, 16) if site else None)


def _count(key: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) <= 20 and least <= int(text) <= most):
        raise UsageError(f"{key}={text!r} is not a whole number from {least} to {most:,}.")
    return int(text)
