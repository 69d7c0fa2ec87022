"""Has a stopped thread map some of its code anew, from files that bpfsee hands to it.

The thread makes a pair of sockets, receives the files and maps them. Each call is followed by code
that closes those descriptors and restores its registers, so it goes on even if the follower is
killed. We let it run into that code after the last call.
"""

import contextlib
import mmap
import os
import socket
import struct
from collections.abc import Generator, Sequence

from bpfsee.arch import registers
from bpfsee.linux import SYSCALLS
from bpfsee.processes.follower.messages import INJECTED, MOST_FILES, Release, Remap
from bpfsee.processes.tracee import SyscallStop, Tracee

_MAP_FIXED = 0x10
_CODE = registers.call_and_go_back(INJECTED << 32 | SYSCALLS["close"])
_SOCKETS = struct.Struct("2i")
_MESSAGE = struct.Struct("32x2Q8x")  # a `struct msghdr` with only its control data
_CONTROL = struct.Struct(f"Q8x{MOST_FILES}i")  # a `struct cmsghdr`, and the descriptors

_Calls = Generator[tuple[str, Sequence[int]], int, None]  # It yields calls, and gets their results.


class Remapping:
    """An errand that carries out a release's remaps. It closes `files` when it is over."""

    def __init__(self, thread: Tracee, request: Release, files: Sequence[int]) -> None:
        self.has_failed = True
        self._thread, self._code = thread, request.spare_code
        self._files, self._memory = list(files), -1
        self._calls = self._all_calls(request.remaps)
        self._saved: registers.Registers | None = None
        self._sp = 0

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = -1

    __del__ = close  # for a thread that is killed on the way

    def begin(self) -> bool:
        """Returns whether it is over already. Inside execve, it begins at that call's exit."""
        self._saved = self._thread.registers()
        try:
            self._memory = os.open(f"/proc/{self._thread.tid}/mem", os.O_RDWR)
            os.pwrite(self._memory, _CODE, self._code)
            self._close_afterwards(())
        except OSError:
            self.close()
            return True
        self._call(*next(self._calls))
        return False

    def at_syscall(self, stop: SyscallStop) -> bool:
        if self._saved is None:
            return self.begin()
        is_ours = (stop.pc, stop.sp) == (self._code + registers.SYSCALL_BYTES, self._sp)
        if is_ours and stop.is_exit:
            try:
                self._call(*self._calls.send(stop.result))
            except (StopIteration, OSError):
                self.close()
                return True
        return False

    def at_handler(self) -> bool:
        """The errand goes on, since the handler runs on top of our frame and returns to it."""
        return False

    def _call(self, name: str, arguments: Sequence[int]) -> None:
        assert self._saved
        number = INJECTED << 32 | SYSCALLS[name]
        self._thread.set_registers(self._saved.calling(self._code, self._sp, number, arguments))

    def _close_afterwards(self, descriptors: Sequence[int]) -> None:
        assert self._saved
        unused = [-1] * (2 + len(self._files) - len(descriptors))
        self._sp, stack = self._saved.way_back([*descriptors, *unused])
        os.pwrite(self._memory, stack, self._sp)

    def _all_calls(self, remaps: Sequence[Remap]) -> _Calls:
        # These lie below the stack pointer, in the zone that signal handlers leave alone.
        control = self._sp - _CONTROL.size
        message = control - _MESSAGE.size
        pair = message - _SOCKETS.size
        if (yield "socketpair", (socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_CLOEXEC, 0, pair)):
            return
        sockets = _SOCKETS.unpack(os.pread(self._memory, _SOCKETS.size, pair))
        self._close_afterwards(sockets)
        os.pwrite(
            self._memory, _MESSAGE.pack(control, _CONTROL.size) + bytes(_CONTROL.size), message
        )
        self._send_files(sockets[0])
        yield "recvmsg", (sockets[1], message, socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
        length, *files = _CONTROL.unpack(os.pread(self._memory, _CONTROL.size, control))
        files = files[: min(max(length - socket.CMSG_LEN(0), 0) // 4, len(self._files))]
        self._close_afterwards([*sockets, *files])
        if len(files) == len(self._files):
            self.has_failed = False
            how = (mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE | _MAP_FIXED)
            for each in remaps:
                at = yield "mmap", (each.start, each.length, *how, files[each.file], each.offset)
                self.has_failed |= at != each.start

    def _send_files(self, their_socket: int) -> None:
        """Sends the files. If that fails, the thread receives nothing, which ends the errand."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            copy = opened.enter_context(self._thread.borrow(their_socket))
            channel = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM, 0, copy)
            opened.callback(channel.detach)
            fds = struct.pack(f"{len(self._files)}i", *self._files)
            channel.sendmsg([], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)], socket.MSG_DONTWAIT)
