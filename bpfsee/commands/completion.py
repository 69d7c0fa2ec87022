"""`bpfsee completion`: tab completion for a shell."""

import click

from bpfsee.commands.help import Subcommand

VARIABLE = "_BPFSEE_COMPLETE"  # set by the shell's script when it asks for candidates

EXAMPLES = """\b
Examples:
  bpfsee completion bash > ~/.local/share/bash-completion/completions/bpfsee
  bpfsee completion zsh > ~/.zfunc/_bpfsee        with ~/.zfunc in $fpath
  bpfsee completion fish > ~/.config/fish/completions/bpfsee.fish
"""


def answer(root: click.Command, instruction: str) -> int:
    from click.shell_completion import shell_complete

    return shell_complete(root, {}, "bpfsee", VARIABLE, instruction)


@click.command("completion", cls=Subcommand, epilog=EXAMPLES)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that gives a shell tab completion for bpfsee."""
    context.exit(answer(context.find_root().command, f"{shell}_source"))
