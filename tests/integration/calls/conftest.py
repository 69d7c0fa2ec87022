"""Compares a result with the calls that a workload says it made (see calls_expect.h)."""

import functools
from collections import Counter

import pytest

# The compiler's start-up code makes these, in ways that differ from build to build.
UNANNOUNCED = {"__libc_start_main", "__cxa_finalize", "__cxa_atexit", "atexit"}


class Profile:
    def __init__(self, result, process):
        self.result, self.process = result, process
        self.announced = Counter((process.stdout or "").splitlines())
        for row in result["functions"]:  # since glibc 2.38, a program's strtol is __isoc23_strtol
            if "__isoc23_strtol" in row["names"] and "strtol" in self.announced:
                row["names"].append("strtol")
        self.rows = {name: row for row in result["functions"] for name in row["names"]}
        self.gaps = "\n".join(gap["cause"] for gap in result["gaps"])

    def __getitem__(self, name):
        return self.rows[name]

    def calls(self, name):
        return sum(row["calls"] for row in self.result["functions"] if name in row["names"])

    def miscounts(self, ignored=()):
        """What was counted and what was announced, wherever the two differ."""
        counted = Counter()
        for row in self.result["functions"]:
            announced = [name for name in row["names"] if name in self.announced]
            counted[tuple(announced or row["names"])] += row["calls"]
        counted.update({(name,): 0 for name in self.announced if name not in self.rows})
        pairs = {
            "/".join(names): (calls, sum(self.announced[name] for name in names))
            for names, calls in counted.items()
            if UNANNOUNCED.isdisjoint(names) and set(ignored).isdisjoint(names)
        }
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def assert_exact(self, ignored=()):
        assert self.process.returncode == 0, self.process.stderr
        assert self.announced
        assert self.miscounts(ignored) == {}
        # The workloads announce by raw system calls, which faults can't reach.
        causes = [gap["cause"] for gap in self.result["gaps"] if gap["incomplete"]]
        assert self.result["complete"] or all("without libc" in each for each in causes or [""]), (
            causes
        )


@pytest.fixture(scope="session")
def profile_with(result_of):
    """profile_with("probes")("-e", "str*", "--", program) runs `bpfsee calls`."""

    def run(engine, *args, **options):
        return Profile(*result_of("calls", "--engine", engine, *args, **options))

    return lambda engine: functools.partial(run, engine)


@pytest.fixture(
    scope="session", params=[pytest.param("probes", marks=pytest.mark.kernel), "preload"]
)
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def profile(profile_with, engine):
    """A test that takes this runs through each engine."""
    return profile_with(engine)


@pytest.fixture(scope="session")
def probes(profile_with):
    return profile_with("probes")


@pytest.fixture(scope="session")
def preload(profile_with):
    return profile_with("preload")


@pytest.fixture(scope="session")
def workload(build):
    """Built so that the calls in the source are those in the code, tail calls included."""
    return lambda name, *flags, **options: build(
        name, "-O2", "-fno-builtin", "-U_FORTIFY_SOURCE", *flags, "-lm", **options
    )
