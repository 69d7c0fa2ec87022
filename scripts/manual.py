"""Writes a man page for each command, from its help: manual.py FOLDER"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from bpfsee import __version__, cli

DOCS = "/usr/share/doc/bpfsee"


def roff(text: str) -> str:
    """One line of text that roff takes literally."""
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", "")
    return rf"\&{text}"


def definitions(title: str, rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    yield f".SH {title.upper()}"
    for term, text in rows:
        yield from (".TP", rf"\fB{roff(term)}\fR", roff(text))


def page(
    context: click.Context, summary: str, sections: dict[str, list[tuple[str, str]]]
) -> Iterator[str]:
    command, name = context.command, context.command_path.replace(" ", "-")
    yield f'.TH {name.upper()} 1 "" "bpfsee {__version__}" "User Commands"'
    yield from (".nh", ".ad l", ".SH NAME", rf"{name} \- {summary[0].lower()}{summary[1:-1]}")
    usage = " ".join(command.collect_usage_pieces(context))
    yield from (".SH SYNOPSIS", f".B {context.command_path}", roff(usage), ".SH DESCRIPTION")
    yield "\n.PP\n".join(
        roff(" ".join(paragraph.split()))
        for paragraph in inspect.cleandoc(command.help or "").split("\n\n")
    )
    for title, rows in sections.items():
        yield from definitions(title, rows)
    if examples := [line for line in (command.epilog or "").splitlines() if line.startswith(" ")]:
        yield from (".SH EXAMPLES", ".nf", *(roff(line.strip()) for line in examples), ".fi")
    yield from (".SH SEE ALSO", roff(f"bpfsee(1), and the manual in {DOCS}."))


def write_pages(folder: Path) -> None:
    top = click.Context(cli.bpfsee, info_name="bpfsee", **cli.bpfsee.context_settings)
    commands = [(f"bpfsee-{name}(1)", summary) for name, summary in cli.SUBCOMMANDS.items()]
    options = [each.get_help_record(top) for each in cli.bpfsee.get_params(top)]
    pages = {"bpfsee": page(top, cli.bpfsee.help, {"Commands": commands, "Options": options})}
    for name, summary in cli.SUBCOMMANDS.items():
        command = cli.bpfsee.get_command(top, name)
        context = click.Context(command, top, name)
        pages[f"bpfsee-{name}"] = page(context, summary, command.sections(context))
    for name, lines in pages.items():
        (folder / f"{name}.1").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_pages(Path(sys.argv[1]))
