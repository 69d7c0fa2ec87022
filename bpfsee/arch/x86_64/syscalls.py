"""The system calls of x86's three ABIs: their numbers, names and arguments."""

import functools
from typing import NamedTuple

from system_calls.tables.i386 import syscalls_i386
from system_calls.tables.x32 import syscalls_x32
from system_calls.tables.x86_64 import syscalls_x86_64

from bpfsee.layouts import read_layouts

LAYOUTS = read_layouts("shim", "syscalls/records.h", "arch/x86_64/syscall_numbers.h")
NATIVE_ABI = "x86_64"
ROLE_SLOTS = LAYOUTS.numbers["ROLE_SLOTS"]
# These keep their arguments elsewhere than their namesakes do, and libc has long avoided them.
ODD_ARGUMENTS = {("i386", "mmap"), ("i386", "fanotify_mark")}

_X32_BIT, _SOCKETCALL, _IPC, _OPERATIONS, _BLOCK_SLOTS, _VARIANT_SHIFT = (
    LAYOUTS.numbers[name]
    for name in "X32_BIT I386_SOCKETCALL I386_IPC OPERATIONS BLOCK_SLOTS VARIANT_SHIFT".split()  # noqa: SIM905
)
_FIRST_NUMBERS = {"x86_64": 0, "i386": 0, "x32": _X32_BIT}  # in the order of their slots
# i386 reaches many calls through these two, by an operation's number.
_OPERATION_NAMES = {
    _SOCKETCALL: "- socket bind connect listen accept getsockname getpeername socketpair send recv"
    " sendto recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    _IPC: "- semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - -"
    " shmat shmdt shmget shmctl",
}
# How many arguments each native call takes: a digit for each number, in runs from a first one.
_ARGUMENT_COUNTS = {
    0: "33312223363214403443321505333333120221304333663323233455500314213341245332112232"
    "11221221232233312221140301100200022223333111122243222361222323223111222100326521"
    "21012522142213632664666666035554443332222163312153313144531044342112224144326635"
    "41552345545320324434534345343365123644464632144244213214445525453214236653345332"
    "535133666421564",
    424: "426435253322343456543421254443464444433665455",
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
        """Its place in the table of roles, as `role_slot_of` finds it."""
        if self.operation:
            return 3 * _BLOCK_SLOTS + (self.nr == _IPC) * _OPERATIONS + self.operation
        return list(_FIRST_NUMBERS).index(self.abi) * _BLOCK_SLOTS + self.nr % _X32_BIT

    @property
    def argument_count(self) -> int:
        """All six registers count where the number isn't known."""
        for first, counts in _ARGUMENT_COUNTS.items():
            if self.abi == NATIVE_ABI and 0 <= self.nr - first < len(counts):
                return int(counts[self.nr - first])
        return 6


@functools.cache
def known_syscalls() -> dict[Syscall, str]:
    tables = {"x86_64": syscalls_x86_64, "i386": syscalls_i386, "x32": syscalls_x32}
    names = {Syscall(abi, nr): name for abi, table in tables.items() for name, nr in table.items()}
    for nr, words in _OPERATION_NAMES.items():
        for operation, name in enumerate(words.split()):
            if name != "-":
                names[Syscall("i386", nr, operation)] = name
    return names


def numbered_syscalls() -> list[Syscall]:
    """Every number that has a slot of its own, with a name or without."""
    firsts = _FIRST_NUMBERS.items()
    plain = [Syscall(abi, first + nr) for abi, first in firsts for nr in range(_BLOCK_SLOTS)]
    return plain + [
        Syscall("i386", nr, at) for nr in _OPERATION_NAMES for at in range(1, _OPERATIONS)
    ]


def names_of_number(nr: int) -> set[str]:
    """A bare number means a native call or one of x32, since those two never overlap."""
    return {each.name for each in numbered_syscalls() if each.nr == nr and each.abi != "i386"}


@functools.lru_cache(maxsize=4096)
def identified(call: int) -> Syscall:
    """Reads a number that `identify_call` has made."""
    variant, nr = divmod(call, 1 << _VARIANT_SHIFT)
    nr -= nr >> 31 << 32
    if not variant:
        return Syscall("x32" if nr >= _X32_BIT else NATIVE_ABI, nr)
    operation = Syscall("i386", nr, variant - 1)
    return operation if operation in known_syscalls() else Syscall("i386", nr)
