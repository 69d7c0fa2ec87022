"""Answers supervisors that ask how to walk the stacks of a process."""

import os
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bpfsee.errors import BpfseeError
from bpfsee.processes.helpers import start_without_signals

if TYPE_CHECKING:
    from bpfsee.binaries.layout_server import LayoutServer


class LayoutService:
    """A thread behind a socket in the run's folder. It loads nothing until it is first asked."""

    def __init__(self, address: Path, rules: Path, is_ours: Callable[[int], bool]) -> None:
        self._rules_path, self._is_ours = rules, is_ours
        self.is_busy = False
        rules.touch()
        rules.chmod(0o644)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        folder = os.open(address.parent, os.O_PATH)
        try:  # A socket's path must be short.
            self._listener.bind(f"/proc/self/fd/{folder}/{address.name}")
        finally:
            os.close(folder)
        address.chmod(0o666)
        self._listener.listen()
        self._thread = threading.Thread(target=self._run, name="layouts", daemon=True)
        start_without_signals(self._thread)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        if "_server" in vars(self):
            self._server.close()

    @cached_property
    def _server(self) -> "LayoutServer":
        from bpfsee.binaries.layout_server import LayoutServer
        from bpfsee.results.gaps import Gaps

        return LayoutServer(Gaps(), os.open(self._rules_path, os.O_WRONLY))

    def _run(self) -> None:
        with selectors.PollSelector() as sockets:
            sockets.register(self._listener, selectors.EVENT_READ, self._listener)
            with suppress(OSError):  # `accept` fails once the listener is shut down.
                while True:
                    for key, _ in sockets.select():
                        if key.data is self._listener:
                            peer = self._listener.accept()[0]
                            sockets.register(peer, selectors.EVENT_READ, peer)
                        elif not self._answer(key.data):
                            sockets.unregister(key.data)
                            key.data.close()
            for key in sockets.get_map().values():
                if key.data is not self._listener:
                    key.data.close()

    def _answer(self, peer: socket.socket) -> bool:
        """Returns whether to keep the connection. A supervisor runs as the program's user, so it
        may ask only about the run's own processes."""
        self.is_busy = True
        try:
            if not peer.recv(1, socket.MSG_PEEK):
                return False
            from bpfsee.binaries.layout_server import receive_request

            request = receive_request(peer)
            answer = self._server.answer(request)[0] if self._is_ours(request.tid) else b"?"
            peer.send(answer, socket.MSG_DONTWAIT)
            return True
        except (OSError, ValueError, BpfseeError):
            return False
        finally:
            self.is_busy = False
