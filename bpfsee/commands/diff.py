"""`bpfsee diff`: what changed between two saved results."""

import contextlib
import math

import click

from bpfsee.commands.help import Subcommand
from bpfsee.commands.output import output_options, refuse_overwriting
from bpfsee.errors import BpfseeError, UsageError
from bpfsee.reporters.options import OutputOptions

EXAMPLES = """\b
Examples:
  bpfsee diff before.json after.json
  bpfsee diff --fail-above 5 main.json branch.json    a CI gate
  bpfsee diff -o changes.html before.json after.json
"""


def _percentage(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text.strip().removesuffix("%"))) < math.inf:
            return value
    raise click.BadParameter(f"{text!r} is not a percentage of 0 or more, such as 5 or 2.5.")


@click.command("diff", cls=Subcommand, epilog=EXAMPLES)
@click.argument("old", type=click.Path(readable=False, allow_dash=True))
@click.argument("new", type=click.Path(readable=False, allow_dash=True))
@click.option(
    "--fail-above",
    metavar="PERCENT",
    callback=_percentage,
    help="Exit with 1 if a count or bytes grew by more. Growth from zero exceeds any percentage.",
)
@output_options("diff")
def command(old: str, new: str, fail_above: float | None, output: OutputOptions) -> None:
    """Show what grew, shrank, came and went between two saved JSON results.

    Stacks are matched by their functions' names, so the program may be rebuilt in between.
    """
    from bpfsee.commands.saved import read_result
    from bpfsee.comparing.diff import compare
    from bpfsee.comparing.report import render, verdict_of
    from bpfsee.files.destination import open_destination
    from bpfsee.reporters import formats
    from bpfsee.reporters.messages import tell
    from bpfsee.reporters.sink import needs_verdict

    if old == new == "-":
        raise UsageError("only one of OLD and NEW can come from stdin.")
    reports = [(path or "-", format or "table") for path, format in output.reports()]
    for _, format in reports:
        formats.check_fits(format, "diff")
    refuse_overwriting(output.paths, old, new)
    with contextlib.ExitStack() as cleanup:
        outs = [cleanup.enter_context(contextlib.closing(open_destination(p))) for p, _ in reports]
        diff = compare(read_result(old), read_result(new), fail_above)
        for out, (_, format) in zip(outs, reports, strict=True):
            size = out.size()
            width = size.columns if size else None
            try:
                out.write(render(diff, format, output.view(format), width, out.has_colour()))
            except BrokenPipeError:
                pass  # the gate's status still counts
            except OSError as error:
                cause = f"can't write the report to {out.name}: {error.strerror}."
                raise BpfseeError(cause) from None
    if needs_verdict(output.paths, outs):
        tell(verdict_of(diff).text)
    if diff.exceeded:
        raise click.exceptions.Exit(1)
    if fail_above is not None and not diff.complete:
        raise BpfseeError(
            "an incomplete result can hide growth, so the gate can't pass. "
            "`bpfsee report FILE` shows what was missed."
        )
