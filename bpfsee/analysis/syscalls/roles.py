"""What an engine must know of each system call: the rows of `struct role`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from bpfsee.analysis.syscalls.choice import Choice, matching
from bpfsee.analysis.syscalls.records import NUMBERS, STRUCTS
from bpfsee.arch import syscalls as abi
from bpfsee.results.syscalls import is_idle_wait

T = TypeVar("T")

_MSG_PEEK, _MAP_ANONYMOUS, _AT_EMPTY_PATH = 0x2, 0x20, 0x1000


class Use(NamedTuple):
    """How a call uses descriptors. Arguments are numbered from 1, and 0 means none."""

    kind: str  # a member of `enum kind`
    descriptor: int = 1
    destination: int = 0
    flags_argument: int = 0
    flag: int = 0

    def descriptors_in(self, arguments: Sequence[int]) -> list[int]:
        has_flag = bool(self.flags_argument and arguments[self.flags_argument - 1] & self.flag)
        if self.kind == ("UNLESS_FLAG" if has_flag else "IF_FLAG"):
            return []
        return [as_int(arguments[at - 1]) for at in (self.descriptor, self.destination) if at]


class PathUse(NamedTuple):
    """Which arguments are paths, and which descriptors those are relative to."""

    paths: tuple[int, int]
    folders: tuple[int, int] = (0, 0)
    kind: str = "PLAIN"  # a member of `enum path_kind`


_USES = {
    "read readv pread64 preadv*": Use("READS"),
    "recv recvfrom": Use("READS", flags_argument=4, flag=_MSG_PEEK),
    "recvmsg": Use("READS", flags_argument=3, flag=_MSG_PEEK),
    "recvmmsg*": Use("READS_MANY", flags_argument=4, flag=_MSG_PEEK),
    "write writev pwrite* send sendto sendmsg vmsplice": Use("WRITES"),
    "sendmmsg": Use("WRITES_MANY"),
    "sendfile*": Use("READS", descriptor=2, destination=1),
    "splice copy_file_range": Use("READS", destination=3),
    "tee": Use("READS", destination=2),
    "open openat* creat open_by_handle_at socket memfd_create": Use("OPENS", descriptor=0),
    "bind connect listen": Use("ADDRESSES"),
    "close": Use("CLOSES"),
    # glibc's fstat is one of these.
    "newfstatat fstatat64": Use("IF_FLAG", flags_argument=4, flag=_AT_EMPTY_PATH),
    "statx": Use("IF_FLAG", flags_argument=3, flag=_AT_EMPTY_PATH),
    "mmap mmap2": Use("UNLESS_FLAG", descriptor=5, flags_argument=4, flag=_MAP_ANONYMOUS),
    "_llseek accept* cachestat dup* epoll_ctl epoll_pwait* epoll_wait fadvise64* fallocate"
    " fchdir fchmod fchown fchown32 fcntl* fdatasync f*xattr flock fstat fstat64 fstatfs* fsync"
    " ftruncate* getdents* getpeername getsock* inotify_*_watch io_uring_enter io_uring_register"
    " ioctl lseek mq_timed* pidfd_getfd pidfd_send_signal readahead setns setsockopt shutdown"
    " sync_file_range syncfs timerfd_?ettime*": Use("USES"),
}
_PATH_USES = {
    "access acct chmod chown* chroot creat getxattr lchown* l*xattr lstat* mkdir mknod old*stat"
    " !oldfstat open readlink removexattr rmdir setxattr stat stat64 statfs* swapo* truncate*"
    " umount* unlink uselib utime utimes": PathUse((1, 0)),
    "faccessat* fchmodat* fchownat file_[gs]etattr fspick fstatat64 futimesat mkdirat mknodat"
    " mount_setattr name_to_handle_at newfstatat openat* open_tree* readlinkat statx unlinkat"
    " utimensat* *xattrat": PathUse((2, 0), (1, 0)),
    "link pivot_root rename": PathUse((1, 2)),
    "linkat move_mount renameat*": PathUse((2, 4), (1, 3)),
    # A link's target and a mount's source are only text, and need not be paths.
    "inotify_add_watch mount quotactl symlink": PathUse((2, 0)),
    "symlinkat": PathUse((3, 0), (2, 0)),
    "fanotify_mark": PathUse((5, 0), (4, 0)),
    "bind connect": PathUse((2, 0), kind="OF_SOCKET"),
    "execve": PathUse((1, 0), kind="OF_PROGRAM"),
    "execveat": PathUse((2, 0), (1, 0), "OF_PROGRAM"),
    "chdir": PathUse((1, 0), kind="OF_FOLDER"),
}


def as_int(register: int) -> int:
    """Reads an argument that is an `int` in C."""
    return (register + (1 << 31)) % (1 << 32) - (1 << 31)


def use_of(syscall: abi.Syscall) -> Use:
    return _uses().get(syscall) or Use("USES", descriptor=0)


def path_use_of(syscall: abi.Syscall) -> PathUse:
    return _path_uses().get(syscall) or PathUse((0, 0))


def role_table(choice: Choice | None) -> Any:
    """Returns an array of `struct role`, by slot."""
    table = (STRUCTS["role"] * abi.ROLE_SLOTS)()
    for syscall, name in abi.known_syscalls().items():
        role = table[syscall.slot]
        role.is_fork = name.startswith("clone") or name.endswith("fork")
        role.is_sigreturn = name.endswith("sigreturn")
        role.is_idle_wait = is_idle_wait(name)
    if choice:
        for slot in choice.slots():
            table[slot].is_chosen = True
        table[-1].is_chosen = choice.takes_unknown
    for syscall, use in _uses().items():
        role = table[syscall.slot]
        role.kind = NUMBERS[f"KIND_{use.kind}"]
        _, role.descriptor, role.destination, role.flags_argument, role.flag = use
    for syscall, (paths, folders, kind) in _path_uses().items():
        role = table[syscall.slot]
        role.paths, role.folders, role.path_kind = paths, folders, NUMBERS[f"PATH_{kind}"]
    return table


@functools.cache
def _uses() -> dict[abi.Syscall, Use]:
    return _by_syscall(_USES)


@functools.cache
def _path_uses() -> dict[abi.Syscall, PathUse]:
    return _by_syscall(_PATH_USES)


def _by_syscall(by_globs: dict[str, T]) -> dict[abi.Syscall, T]:
    known = abi.known_syscalls()
    names = set(known.values())
    by_name = {name: value for globs, value in by_globs.items() for name in matching(globs, names)}
    return {
        syscall: by_name[name]
        for syscall, name in known.items()
        if name in by_name and (syscall.abi, name) not in abi.ODD_ARGUMENTS
    }
