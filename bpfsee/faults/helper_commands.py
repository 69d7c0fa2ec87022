"""The shell commands of `--setup` and `--check`, which run as the program does, without faults."""

from bpfsee.errors import BpfseeError
from bpfsee.processes.launch import Launch
from bpfsee.results.common import Exit
from bpfsee.wording import ending


def shell_launch(command: str, beside: Launch) -> Launch:
    argv = ("/bin/sh", "-c", command)
    return Launch(argv, user=beside.user, env=beside.env, cwd=beside.cwd, foreground=False)


def setup_failure(command: str, exit_: Exit, said: str = "") -> BpfseeError:
    return BpfseeError(f"--setup {command!r} ended with {ending(exit_)}. {said}".strip())
