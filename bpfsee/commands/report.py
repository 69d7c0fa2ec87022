"""`bpfsee report`: a saved result, in another format."""

import click

from bpfsee.commands.help import Subcommand
from bpfsee.commands.output import output_options, refuse_overwriting
from bpfsee.errors import UsageError
from bpfsee.reporters.options import OutputOptions
from bpfsee.results.kinds import KINDS

EXAMPLES = """\b
Examples:
  bpfsee report run.json                    the table again
  bpfsee report run.json --top 0 --sort calls
  bpfsee report leaks.json --show all       reachable blocks too
  bpfsee report run.json -o run.html        a page with a flame graph
  bpfsee report run.json -o run.pprof       for go tool pprof
"""


@click.command("report", cls=Subcommand, epilog=EXAMPLES)
@click.argument("file", type=click.Path(readable=False, allow_dash=True))
@output_options(None)
def command(file: str, output: OutputOptions) -> None:
    """Show a saved JSON result, in any format that fits it.

    FILE comes from `-o FILE.json`, or is - for stdin. Needs neither root nor the traced program.
    """
    from bpfsee.commands.saved import read_result

    refuse_overwriting(output.paths, file)
    result = read_result(file)
    sort_keys = KINDS[result.kind].sort_keys
    if output.sort and output.sort not in sort_keys:
        choices = f"Choose from {', '.join(sort_keys)}." if sort_keys else "Leave --sort out."
        raise UsageError(f"a {result.kind} result can't be sorted by {output.sort}. {choices}")
    with output._replace(kind=result.kind).open(launched=False) as sink:
        sink.write(result)
