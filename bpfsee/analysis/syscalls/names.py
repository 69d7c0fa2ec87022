"""System calls' names, and how bpf/syscall_facts.h packs a call and its outcome into one number."""

import errno
import functools
from typing import NamedTuple

from system_calls.tables.i386 import syscalls_i386
from system_calls.tables.x32 import syscalls_x32
from system_calls.tables.x86_64 import syscalls_x86_64

VARIANT_SHIFT, ERROR_SHIFT, BAR_SHIFT = 32, 40, 56
BLOCKED = 0xFFFF  # in place of an error: the call never returned
X32_BIT = 1 << 30
OPERATIONS = 32
BLOCK_SLOTS = 1024
ROLE_SLOTS = 3 * BLOCK_SLOTS + 2 * OPERATIONS + 1  # the last is for every other number
MACROS = {
    "VARIANT_SHIFT": VARIANT_SHIFT,
    "ERROR_SHIFT": ERROR_SHIFT,
    "BAR_SHIFT": BAR_SHIFT,
    "BLOCKED": BLOCKED,
    "X32_BIT": X32_BIT,
    "OPERATIONS": OPERATIONS,
    "BLOCK_SLOTS": BLOCK_SLOTS,
    "ROLE_SLOTS": ROLE_SLOTS,
}

_SOCKETCALL, _IPC = 102, 117
# i386 reaches many calls through these two, by an operation's number.
_OPERATIONS = {
    _SOCKETCALL: "- socket bind connect listen accept getsockname getpeername socketpair send recv"
    " sendto recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    _IPC: "- semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - -"
    " shmat shmdt shmget shmctl",
}
# Python knows some numbers by a second name, and lacks those that leak out of the kernel.
_ERRORS = {
    **errno.errorcode,
    errno.EAGAIN: "EAGAIN",
    errno.EDEADLK: "EDEADLK",
    errno.EOPNOTSUPP: "EOPNOTSUPP",
    133: "EHWPOISON",
    515: "ENOIOCTLCMD",
    524: "ENOTSUPP",
}


class Syscall(NamedTuple):
    abi: str
    nr: int
    operation: int = 0

    @property
    def name(self) -> str:
        return known_syscalls().get(self) or f"syscall_{self.nr}"

    @property
    def slot(self) -> int:
        """As `role_of` finds it."""
        if self.operation:
            return 3 * BLOCK_SLOTS + (self.nr == _IPC) * OPERATIONS + self.operation
        return ("x86_64", "i386", "x32").index(self.abi) * BLOCK_SLOTS + self.nr % X32_BIT


@functools.cache
def known_syscalls() -> dict[Syscall, str]:
    tables = {"x86_64": syscalls_x86_64, "i386": syscalls_i386, "x32": syscalls_x32}
    names = {Syscall(abi, nr): name for abi, table in tables.items() for name, nr in table.items()}
    for nr, words in _OPERATIONS.items():
        for operation, name in enumerate(words.split()):
            if name != "-":
                names[Syscall("i386", nr, operation)] = name
    return names


def numbered_syscalls() -> list[Syscall]:
    """Every number that has a slot of its own, with a name or without."""
    firsts = {"x86_64": 0, "i386": 0, "x32": X32_BIT}
    plain = [Syscall(abi, first + nr) for abi, first in firsts.items() for nr in range(BLOCK_SLOTS)]
    return plain + [Syscall("i386", nr, at) for nr in _OPERATIONS for at in range(1, OPERATIONS)]


def unpack(what: int) -> tuple[Syscall, int, int]:
    """The call, its error or 0, and its histogram bar."""
    return _syscall(what % (1 << ERROR_SHIFT)), what >> ERROR_SHIFT & 0xFFFF, what >> BAR_SHIFT


def error_name(number: int) -> str:
    return _ERRORS.get(number) or f"errno {number}"


@functools.lru_cache(maxsize=4096)
def _syscall(call: int) -> Syscall:
    variant, nr = divmod(call, 1 << VARIANT_SHIFT)
    nr -= nr >> 31 << 32
    if not variant:
        return Syscall("x32" if nr >= X32_BIT else "x86_64", nr)
    operation = Syscall("i386", nr, variant - 1)
    return operation if operation in known_syscalls() else Syscall("i386", nr)
