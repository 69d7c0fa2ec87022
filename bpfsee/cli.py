"""The `bpfsee` command: finds the subcommand, and turns errors into a message and a status."""

import importlib
import sys

import click

from bpfsee.errors import BpfseeError

SUBCOMMANDS = ("calls", "syscalls", "leaks", "fault", "hunt", "report", "diff", "doctor")


class OnDemandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        command: click.Command = importlib.import_module(f"bpfsee.commands.{cmd_name}").command
        return command


@click.group(cls=OnDemandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="bpfsee")
def bpfsee() -> None:
    """See how a program uses libc and the kernel, and find where it breaks."""


def main() -> None:
    try:
        bpfsee(prog_name="bpfsee")
    except BpfseeError as error:
        click.echo(f"bpfsee: {error}", err=True)
        sys.exit(error.status)
