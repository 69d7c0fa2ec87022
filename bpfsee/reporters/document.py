"""The blocks of a report for people. A layout yields them; the terminal and the page draw them.

Layouts pass a target's text as it is: making it safe is the job of whatever draws it.
Blocks are structs because dataclasses are slow to define, which every run would pay for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

from msgspec import Struct

from bpfsee.reporters.text import counted
from bpfsee.results.common import Bucket, Result, Stack

if TYPE_CHECKING:
    from bpfsee.results.leaks import HeapSample

Tone = Literal["plain", "good", "bad", "warn", "dim"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class View:
    """The user's choice of what to show."""

    top: int = 20  # rows in a table; 0 for all
    stacks: int = 10  # stacks or histograms in a section; 0 for all
    sort: str | None = None
    show: tuple[str, ...] = ()  # states of leak sites, beyond the default
    previous: Result | None = None  # on a live screen, the update before: the base of rates

    def first_rows(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[: self.top or None]

    def first_stacks(self, stacks: Sequence[T]) -> Sequence[T]:
        return stacks[: self.stacks or None]


class Verdict(Struct, frozen=True):
    """The report's first line."""

    text: str
    tone: Tone = "plain"


class Heading(Struct, frozen=True):
    text: str


class Paragraph(Struct, frozen=True):
    text: str
    tone: Tone = "plain"
    label: str = ""  # a word in front, which alone takes the tone


class Verbatim(Struct, frozen=True):
    """A line that is never wrapped or cut, such as a command to paste."""

    text: str
    label: str = "Replay"  # what a page calls it


class Column(Struct, frozen=True):
    title: str
    numeric: bool = True
    # On a narrow terminal, columns above 0 are dropped, the highest first, and text is cut.
    expendable: int = 0


class Cell(Struct, frozen=True):
    text: str = ""
    value: float | None = None  # what a page sorts by
    tone: Tone = "plain"
    unit: str = ""  # where a column mixes units, a page sorts each apart
    subject: str = ""  # a page links a row to the stacks and histograms that have its subject


class Table(Struct, frozen=True):
    """Columns that are empty in every row aren't drawn."""

    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]

    def filled_columns(self) -> list[int]:
        return [i for i in range(len(self.columns)) if any(row[i].text for row in self.rows)]


class Hidden(Struct, frozen=True):
    """Says how many rows or stacks `--top` left out. Nothing is drawn for none."""

    count: int
    noun: str
    detail: str = ""

    def text(self) -> str:
        return f"… {counted(self.count, 'more ' + self.noun)}{self.detail} (--top 0 shows all)"


class Trace(Struct, frozen=True):
    title: str
    stack: Stack
    cut: bool = False
    tone: Tone = "plain"
    subject: str = ""


class Histogram(Struct, frozen=True):
    title: str
    buckets: Sequence[Bucket]
    subject: str = ""


class Timeline(Struct, frozen=True):
    title: str
    samples: Sequence["HeapSample"]


Block = Verdict | Heading | Paragraph | Verbatim | Table | Hidden | Trace | Histogram | Timeline
