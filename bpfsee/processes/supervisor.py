"""Starts a supervisor: a program built on shim/ptrace/follow.h, which follows a command."""

import errno
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from bpfsee.errors import BpfseeError


class Supervisor:
    """It follows a `Child` that is yet to be started, and whose `Launch` has `before_exec` set.

    It is a process in a session of its own, so the command doesn't depend on bpfsee.
    """

    def __init__(
        self,
        program: Path,
        pid: int,
        has_filter: bool,
        exchange: int,
        layout_fds: tuple[int, int] | None = None,
    ) -> None:
        """`exchange` becomes its EXCHANGE_FD. To walk stacks, it needs a `LayoutServer`'s `fds`."""
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        layouts, rules = layout_fds or (subprocess.DEVNULL, -1)
        with theirs:
            self._process = subprocess.Popen(
                [str(program), str(pid), str(int(has_filter)), str(rules)],
                stdin=theirs.fileno(),
                stdout=exchange,
                stderr=layouts,
                pass_fds=[rules] if layout_fds else [],
                cwd="/",
                env={},
                start_new_session=True,
            )
        answer = self.channel.recv(4)
        if error := int.from_bytes(answer, sys.byteorder) if answer else errno.ESRCH:
            self.close()
            raise BpfseeError(
                f"can't follow the command with ptrace: {os.strerror(error)}. A debugger around"
                " bpfsee, a sandbox, or kernel.yama.ptrace_scope above 1 can forbid it."
            )

    def close(self) -> None:
        """The supervisor exits now, or with a filter when the command's last process does."""
        self.channel.close()
        threading.Thread(target=self._process.wait, daemon=True).start()
