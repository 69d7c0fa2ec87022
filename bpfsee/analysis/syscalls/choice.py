"""Which system calls `-e` asks for: names, globs, numbers and strace's classes."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence

from bpfsee.arch import syscalls as abi
from bpfsee.errors import UsageError

_STAT, _LSTAT = "stat stat64 oldstat", "lstat lstat64 oldlstat"
_STAT_AT = "newfstatat fstatat64 statx"
_FSTAT = f"fstat fstat64 oldfstat {_STAT_AT}"
_AT = (  # a folder's descriptor, and a path
    f"{_STAT_AT} execveat faccessat* fanotify_mark fchmodat* fchownat file_[gs]etattr fsconfig"
    " fspick futimesat inotify_add_watch linkat mkdirat mknodat mount_setattr move_mount"
    " name_to_handle_at open openat* open_tree* creat readlinkat renameat* symlinkat unlinkat"
    " utimensat* *xattrat"
)
_NETWORK = (
    "accept* bind connect getpeername getsock* listen recv* send* setsockopt shutdown socket"
    " socketpair"
)

# Globs, so that a name's 32-bit forms and later versions come with it.
CLASSES = {
    "file": f"{_AT} {_STAT} {_LSTAT} access acct chdir chmod chown* chroot execve getcwd"
    " getxattr lchown* lgetxattr link listxattr llistxattr lremovexattr lsetxattr mkdir mknod mount"
    " pivot_root quotactl readlink removexattr rename rmdir setxattr statfs* swapo* symlink"
    " truncate* umount* unlink utime utimes",
    "desc": f"{_AT} {_FSTAT} _llseek _newselect bpf cachestat close copy_file_range dup*"
    " epoll_create* epoll_ctl epoll_pwait* epoll_wait eventfd* fadvise64* fallocate fanotify_init"
    " fchdir fchmod fsmount fsopen socketcall"
    " fchown* fcntl* fdatasync f*xattr finit_module flock fstatfs* fsync ftruncate* getdents*"
    " inotify_* io_uring_* ioctl kexec_file_load landlock_* lseek memfd_* mmap* mq_[gnot]*"
    " open_by_handle_at perf_event_open pidfd_* pipe* poll ppoll* pread* process_madvise"
    " process_mrelease pselect6* pwrite* quotactl_fd read readahead readdir readv select sendfile*"
    " setns signalfd* splice sync_file_range syncfs tee timerfd_* userfaultfd vmsplice write*",
    "net": _NETWORK,
    "network": _NETWORK,
    "process": "clone* execve* exit* *fork *kill pidfd_send_signal rt_*sigqueueinfo wait*",
    "signal": "*kill pause pidfd_send_signal rt_* s[gs]etmask sig* io_uring_enter",
    "ipc": "ipc msg* sem* shm*",
    "memory": "brk [gs]et_mempolicy* io_destroy io_setup io_uring_register madvise map_shadow_stack"
    " mbind migrate_pages mincore mlock* mmap* move_pages *mprotect mremap mseal msync munlock*"
    " munmap remap_file_pages shmat shmdt",
    "creds": "cap[gs]et [gs]et*[ug]id [gs]et*[ug]id32 [gs]etgroups* prctl !?etpgid",
    "clock": "adjtimex clock_[ags]* [gs]ettimeofday time",
    "pure": "get[ug]id* gete[ug]id* getpgrp getpid getppid gettid",
    "stat": _STAT,
    "lstat": _LSTAT,
    "fstat": _FSTAT,
    "%stat": f"{_STAT} {_LSTAT} {_FSTAT}",
    "statfs": "statfs*",
    "fstatfs": "fstatfs*",
    "%statfs": "statfs* fstatfs* ustat",
}


def matching(globs: str, names: Iterable[str]) -> set[str]:
    """`globs` are separated by spaces. One that begins with ! takes names out again."""
    names, found = set(names), set[str]()
    for glob in globs.split():
        if glob.startswith("!"):
            found -= set(fnmatch.filter(found, glob[1:]))
        elif glob.isidentifier():  # Compiling a pattern for each plain name would be slow.
            found |= names & {glob}
        else:
            found.update(fnmatch.filter(names, glob))
    return found


class Choice:
    """As in strace, a leading ! turns the whole list into what to leave out."""

    def __init__(self, words: Sequence[str]) -> None:
        self.names = set(abi.known_syscalls().values())
        wanted: set[str] = set()
        unwanted: set[str] = set()
        is_negated = False
        for word in words:
            word = word.removeprefix("trace=")
            is_negated |= word.startswith("!")
            (unwanted if is_negated else wanted).update(self._expand(word.removeprefix("!")))
        self.takes_unknown = not wanted or "*" in wanted
        self._wanted, self._unwanted = wanted, unwanted

    def slots(self) -> list[int]:
        return [each.slot for each in abi.numbered_syscalls() if self.admits(each.name)]

    def admits(self, name: str) -> bool:
        return (self.takes_unknown or name in self._wanted) and name not in self._unwanted

    def _expand(self, word: str) -> set[str]:
        word = word.lower().removesuffix("()")
        if word in ("all", "*"):
            return {"*", *self.names}
        if (number := word.removeprefix("syscall_")).isdecimal() and len(number) < 12:
            if found := abi.names_of_number(int(number)):
                return found
            raise UsageError(f"-e can't single out the system call number {number}.")
        # As in strace, `signal` and `ipc` are classes, although i386 has calls of those names.
        if word not in ("signal", "ipc") and (found := matching(word, self.names)):
            return found
        if globs := CLASSES.get(word.removeprefix("%")):
            return matching(globs, self.names)
        if word.startswith("%"):
            classes = ", ".join(f"%{name}" for name in CLASSES)
            raise UsageError(f"no class of system calls {word!r}. There are: {classes}.")
        similar = difflib.get_close_matches(word, self.names, 1)
        hint = f" Did you mean {similar[0]}?" if similar else ""
        raise UsageError(f"no system call matches {word!r}.{hint}")
