"""Compares tools on one command, and formats the figures."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.running import Command, medians
from benchmarks.tools import Tool

Table = tuple[str, list[list[str]]]  # the first row is the header
Figures = tuple[float, ...] | str


@dataclass
class Bench:
    scratch: Path
    tools: dict[str, Tool]
    rounds: int
    pattern: str

    def compare(self, names: list[str], command: Command, label: str = "") -> dict[str, Figures]:
        """Seconds and peak MB, or the number that the command prints after `label`."""

        def measure(name: str) -> tuple[float, ...]:
            sample = self.tools[name](command)
            return (sample.number_after(label),) if label else sample[:2]

        chosen = ["untraced", *(name for name in names if self.pattern in name)]
        return medians({name: functools.partial(measure, name) for name in chosen}, self.rounds)


def added_costs(bench: Bench, event: str, title: str, names: list[str]) -> Table:
    costs = bench.compare(names, [bench.scratch / "events", event], "cost")
    base = float(costs.pop("untraced")[0])
    added = {n: c if isinstance(c, str) else (c[0] - base,) for n, c in costs.items()}
    ours = next(iter(added.values()), "")
    rows = [
        [name, cell(cost, lambda each: _ns(each[0])), _ratio(cost, ours)]
        for name, cost in added.items()
    ]
    return f"{title}: {_ns(base)} untraced", [["Tool", "Adds", "To the first row"], *rows]


def cell(figures: Figures, show: Callable[[tuple[float, ...]], str]) -> str:
    return figures if isinstance(figures, str) else show(figures)


def _ratio(figures: Figures, base: Figures) -> str:
    if isinstance(figures, str) or isinstance(base, str):
        return ""
    return f"{figures[0] / base[0]:,.2f}"


def _ns(ns: float) -> str:
    if abs(ns) < 1000:
        return f"{ns:.1f} ns" if abs(ns) < 20 else f"{ns:.0f} ns"
    return f"{ns / 1e3:.3g} µs" if ns < 1e6 else f"{ns / 1e6:.3g} ms"


def as_seconds(figures: tuple[float, ...]) -> str:
    return f"{figures[0]:.2f}" if figures[0] >= 0.1 else f"{figures[0]:.3f}"


def as_ms(figures: tuple[float, ...]) -> str:
    return f"{figures[0] * 1e3:.0f} ms" if figures[0] >= 0.01 else f"{figures[0] * 1e3:.1f} ms"


def as_mb(figures: tuple[float, ...]) -> str:
    return f"{figures[1]:.0f} MB"
