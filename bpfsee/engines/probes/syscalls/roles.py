"""What the kernel side must know of each system call: the rows of `struct role`."""

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.syscalls.choice import Choice, matching
from bpfsee.analysis.syscalls.names import ROLE_SLOTS, known_syscalls

_MSG_PEEK, _MAP_ANONYMOUS, _AT_EMPTY_PATH = 0x2, 0x20, 0x1000


class Kind(enum.IntEnum):
    """What a call does with its descriptor."""

    USES = 0
    READS = 1  # with its flag, it only peeks
    WRITES = 2
    READS_MANY = 3  # its result counts messages, not bytes
    WRITES_MANY = 4
    OPENS = 5  # its result is the descriptor
    ADDRESSES = 6  # it changes a socket's name
    IF_FLAG = 7
    UNLESS_FLAG = 8


class Use(NamedTuple):
    """Arguments are numbered from 1."""

    kind: Kind
    descriptor: int = 1
    destination: int = 0
    flags_argument: int = 0
    flag: int = 0


_USES = {
    "read readv pread64 preadv*": Use(Kind.READS),
    "recv recvfrom": Use(Kind.READS, flags_argument=4, flag=_MSG_PEEK),
    "recvmsg": Use(Kind.READS, flags_argument=3, flag=_MSG_PEEK),
    "recvmmsg*": Use(Kind.READS_MANY, flags_argument=4, flag=_MSG_PEEK),
    "write writev pwrite* send sendto sendmsg vmsplice": Use(Kind.WRITES),
    "sendmmsg": Use(Kind.WRITES_MANY),
    "sendfile*": Use(Kind.READS, descriptor=2, destination=1),
    "splice copy_file_range": Use(Kind.READS, destination=3),
    "tee": Use(Kind.READS, destination=2),
    "open openat* creat open_by_handle_at socket memfd_create": Use(Kind.OPENS, descriptor=0),
    "bind connect listen": Use(Kind.ADDRESSES),
    # glibc's fstat is one of these.
    "newfstatat fstatat64": Use(Kind.IF_FLAG, flags_argument=4, flag=_AT_EMPTY_PATH),
    "statx": Use(Kind.IF_FLAG, flags_argument=3, flag=_AT_EMPTY_PATH),
    "mmap mmap2": Use(Kind.UNLESS_FLAG, descriptor=5, flags_argument=4, flag=_MAP_ANONYMOUS),
    "_llseek accept* cachestat close dup* epoll_ctl epoll_pwait* epoll_wait fadvise64* fallocate"
    " fchdir fchmod fchown fchown32 fcntl* fdatasync f*xattr flock fstat fstat64 fstatfs* fsync"
    " ftruncate* getdents* getpeername getsock* inotify_*_watch io_uring_enter io_uring_register"
    " ioctl lseek mq_timed* pidfd_getfd pidfd_send_signal readahead setns setsockopt shutdown"
    " sync_file_range syncfs timerfd_?ettime*": Use(Kind.USES),
}


def role_table(layout: np.dtype[Any], choice: Choice | None, by_fd: bool) -> NDArray[Any]:
    table = np.zeros(ROLE_SLOTS, layout)
    slots: dict[str, list[int]] = {}
    for syscall, name in known_syscalls().items():
        # i386's first mmap has its arguments in memory, and libc has long used mmap2.
        if (syscall.abi, name) != ("i386", "mmap"):
            slots.setdefault(name, []).append(syscall.slot)

    def slots_of(globs: str) -> list[int]:
        return [slot for name in matching(globs, slots) for slot in slots[name]]

    table["is_fork"][slots_of("clone* *fork")] = True
    table["is_sigreturn"][slots_of("*sigreturn")] = True
    if choice:
        table["is_chosen"][choice.slots()] = True
        table["is_chosen"][-1] = choice.takes_unknown
    for globs, use in _USES.items() if by_fd else ():
        chosen = slots_of(globs)
        for field, value in use._asdict().items():
            table[field][chosen] = value
    return table
