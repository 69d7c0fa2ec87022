"""`bpfsee doctor`: what works on this machine, and how to mend what doesn't."""

import click

from bpfsee.commands.help import Subcommand

_COLOURS = {"ok": "green", "limited": "yellow", "failed": "red", "not tried": None}


@click.command("doctor", cls=Subcommand)
@click.option(
    "--format", "format_", type=click.Choice(["table", "json"]), default="table", show_default=True
)
@click.pass_context
def command(context: click.Context, format_: str) -> None:
    """Try each capability that bpfsee needs, and name the fix for any that is missing.

    It needs no privileges, but tries more as root. The status is 1 if a check failed.
    """
    import dataclasses
    import json
    import os

    from bpfsee.doctor import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if format_ == "table":  # a line at a time, since the trials take a moment
            state = click.style(f"{finding.state:11}", fg=_COLOURS[finding.state])
            line = f"{state}{finding.check:19}{finding.detail}"
            click.echo(line, color=False if os.environ.get("NO_COLOR") else None)
    if format_ == "json":
        checks = [dataclasses.asdict(finding) for finding in findings]
        click.echo(json.dumps({"schema": 1, "kind": "doctor", "checks": checks}, indent=2))
    context.exit(int(any(finding.state == "failed" for finding in findings)))
