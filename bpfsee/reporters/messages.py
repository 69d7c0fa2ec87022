"""What bpfsee says beside a report."""

from contextlib import suppress

import click


def tell(message: str) -> None:
    """One line on stderr, which may be closed or full. `print` would then use stdout, or raise."""
    with suppress(OSError):
        click.echo(f"bpfsee: {message}", err=True)
