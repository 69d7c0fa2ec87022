"""The functions and quirks that can be asked for, by name."""

from typing import NamedTuple


class Function(NamedTuple):
    name: str
    errno: str | None  # the default for `--fail`; None if it can't be failed
    aliases: str = ""  # the names that are counted and faulted as this one


FUNCTIONS = (
    Function("read", "EIO"),
    Function("pread", "EIO", "pread64"),
    Function("recv", "ECONNRESET"),
    Function("recvfrom", "ECONNRESET"),
    Function("readv", "EIO"),
    Function("preadv", "EIO", "preadv2 preadv64"),
    Function("recvmsg", "ECONNRESET"),
    Function("write", "ENOSPC"),
    Function("pwrite", "ENOSPC", "pwrite64"),
    Function("send", "ECONNRESET"),
    Function("sendto", "ECONNRESET"),
    Function("writev", "ENOSPC"),
    Function("pwritev", "ENOSPC", "pwritev2 pwritev64"),
    Function("sendmsg", "ECONNRESET"),
    Function("sendfile", "EIO", "sendfile64"),
    Function("splice", "EIO"),
    Function("copy_file_range", "ENOSPC"),
    Function("open", "EACCES", "open64 openat openat64 openat2 creat creat64"),
    Function("close", "EIO"),
    Function("fsync", "EIO", "fdatasync"),
    Function("rename", "EACCES", "renameat renameat2"),
    Function("connect", "ECONNREFUSED"),
    Function("accept", "EMFILE", "accept4"),
    Function("fopen", "EACCES", "fopen64 freopen freopen64"),
    Function("fread", "EIO", "fread_unlocked"),
    Function("fwrite", "ENOSPC", "fwrite_unlocked"),
    Function("fflush", "ENOSPC", "fflush_unlocked"),
    Function("fclose", "ENOSPC"),
    Function("malloc", "ENOMEM"),
    Function("calloc", "ENOMEM"),
    Function("realloc", "ENOMEM", "reallocarray"),
    Function("posix_memalign", "ENOMEM"),
    Function("aligned_alloc", "ENOMEM"),
    Function("memalign", "ENOMEM"),
    Function("valloc", "ENOMEM", "pvalloc"),
    Function("fork", "EAGAIN", "vfork"),
    Function("exec", "EACCES", "execve execv execvp execvpe execl execlp execle fexecve execveat"),
    Function("posix_spawn", "EAGAIN", "posix_spawnp pidfd_spawn pidfd_spawnp"),
    Function("pthread_create", "EAGAIN"),
    Function("mmap", "ENOMEM", "mmap64"),
    Function("ftruncate", "EIO", "ftruncate64 truncate truncate64"),
    Function("fallocate", "ENOSPC", "fallocate64 posix_fallocate posix_fallocate64"),
    Function("stat", "EIO", "stat64 lstat lstat64 fstat fstat64 fstatat newfstatat statx"),
    Function("lseek", "EIO", "lseek64"),
    Function("unlink", "EACCES", "unlinkat remove"),
    Function("mkdir", "EACCES", "mkdirat"),
    Function("getdents", "EIO", "getdents64 readdir"),
    Function("socket", "EMFILE", "socketpair"),
    Function("bind", "EADDRINUSE"),
    Function("pipe", "EMFILE", "pipe2"),
    Function("dup", "EMFILE", "dup2 dup3"),
    Function("waitpid", "EINTR", "wait wait3 wait4 waitid"),
    Function("poll", "EINTR", "ppoll select pselect pselect6"),
    Function("epoll_wait", "EINTR", "epoll_pwait"),
    Function("nanosleep", "EINTR", "clock_nanosleep sleep usleep"),
    Function("qsort", None),
    Function("clock_gettime", None),
    Function("gettimeofday", None),
    Function("time", None),
    Function("rand", None),
    Function("libm", None),
    Function("memcpy", None),
)
NAMES = tuple(function.name for function in FUNCTIONS)
BY_NAME = {  # those that can be failed, also by their aliases
    name: function
    for function in FUNCTIONS
    for name in (function.name, *function.aliases.split())
    if function.errno
}
ENGINES = ("preload", "ptrace")


def _span(first: str, last: str) -> tuple[str, ...]:
    return NAMES[NAMES.index(first) : NAMES.index(last) + 1]


READS = _span("read", "recvmsg")
WRITES = _span("write", "sendmsg")
COPIES = _span("sendfile", "copy_file_range")
TRANSFERS = READS + WRITES + COPIES
VECTORS = _span("readv", "recvmsg") + _span("writev", "sendmsg")
ALLOCATORS = _span("malloc", "valloc")
WAITS = _span("waitpid", "nanosleep")
FAILABLE = _span("read", "nanosleep")

# The functions that each quirk touches.
QUIRKS = {
    "junk-memory": tuple(name for name in ALLOCATORS if name != "calloc"),
    "moving-realloc": ("realloc",),
    "unstable-qsort": ("qsort",),
    "uneven-clock": ("clock_gettime", "gettimeofday", "time"),
    "extreme-rand": ("rand",),
    "inexact-math": ("libm",),
    "memcpy-overlap": ("memcpy",),
}
