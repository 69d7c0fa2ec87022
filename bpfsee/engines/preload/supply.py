"""Supplies a run's processes with the library and the arena, for as long as the run lasts."""

import os
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from bpfsee.engines.preload.arena import NUMBERS, Arena
from bpfsee.errors import BpfseeError
from bpfsee.native.build import Artifact
from bpfsee.native.paths import built_path
from bpfsee.native.run_folder import copy_library, new_library_path, remove_library
from bpfsee.processes.janitor import janitor
from bpfsee.processes.launch import Launch, environment_of
from bpfsee.sources import RECORDER_NAME

_LOADING_SECONDS = 0.5  # for a program that is about to load the library


class Supply:
    """A context manager. If bpfsee dies, recording stops and the files are removed.

    Beside the library lie a link to bpfsee's descriptor of the arena, and a socket that hands the
    descriptor to a process that may not follow that link.
    """

    def __init__(self, library: Artifact, arena: Arena) -> None:
        built = built_path(library)
        self._arena = arena
        self.command_ended_ns = 0
        self._library = new_library_path(RECORDER_NAME)
        self._link, self._socket_path = f"{self._library}.state", f"{self._library}.socket"
        with ExitStack() as cleanup:
            cleanup.enter_context(janitor(self._end_after_death, self._note_stop))
            cleanup.callback(self._remove)
            try:
                copy_library(built, self._library)
                os.symlink(f"/proc/{os.getpid()}/fd/{arena.fd}", self._link)
            except OSError as error:
                raise BpfseeError(f"can't write {error.filename}: {error.strerror}.") from None
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.setblocking(False)
            with suppress(OSError):  # The path is too long under an unusual TMPDIR.
                self._listener.bind(self._socket_path)
                os.chmod(self._socket_path, 0o666)
                self._listener.listen(socket.SOMAXCONN)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "Supply":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def preloaded(self, launch: Launch) -> Launch:
        """Adds the variables that shim/record/programs.c takes out again."""
        theirs = environment_of(launch).get("LD_PRELOAD")
        added = {"LD_PRELOAD": str(self._library), "BPFSEE_RECORDING": "1"}
        if theirs is not None:
            added |= {"LD_PRELOAD": f"{theirs}:{self._library}", "BPFSEE_LD_PRELOAD": theirs}
        return replace(launch, env={**launch.env, **added})

    def attend(self, news: int, command: int) -> None:
        """Starts the thread that answers the socket and shows that bpfsee is alive. It also rings
        the bell when the descriptor `news`, or the command's pidfd, becomes readable."""
        stop, stopper = map(self._cleanup.enter_context, socket.socketpair())
        thread = threading.Thread(
            target=self._attend, args=(news, command, stop.fileno()), daemon=True
        )
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(stopper.shutdown, socket.SHUT_WR)

    def _attend(self, news: int, command: int, stop: int) -> None:
        with select.epoll() as sources:
            for source in (news, command, stop, self._listener.fileno()):
                sources.register(source, select.EPOLLIN | select.EPOLLET)
            while stop not in (ready := dict(sources.poll(NUMBERS["HEARTBEAT_MS"] / 1000))):
                self._arena.state.heartbeat += 1
                if command in ready:
                    self.command_ended_ns = self.command_ended_ns or time.monotonic_ns()
                if news in ready or command in ready:
                    self._arena.ring_bell()
                if self._listener.fileno() in ready:
                    self._hand_out_arena()

    def _hand_out_arena(self) -> None:
        with suppress(OSError):  # Nobody else is waiting.
            while True:
                with self._listener.accept()[0] as asker, suppress(ConnectionError):
                    socket.send_fds(asker, [b"!"], [self._arena.fd], socket.MSG_NOSIGNAL)

    def _note_stop(self, is_stopped: bool) -> None:
        self._arena.state.is_stopped = is_stopped

    def _end_after_death(self) -> None:
        self._arena.state.is_over = True
        time.sleep(_LOADING_SECONDS)
        self._remove()

    def _remove(self) -> None:
        remove_library(self._library, self._link, self._socket_path)
