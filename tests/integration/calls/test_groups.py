"""Each --group's globs, against what libc really exports."""

from fnmatch import filter as matching

import pytest

from bpfsee.analysis.calls.options import GROUPS, plain_name
from bpfsee.binaries.elf import open_elf
from bpfsee.binaries.files import system_library

# Members, as programs import them, and near misses.
EXAMPLES = {
    "memory": ("__memcpy_chk memalign memmem reallocarray mmap64", "memfd_create pkey_alloc"),
    "string": ("__strcpy_chk strtok_r isxdigit __ctype_b_loc", "isatty isnan iswalpha strftime"),
    "sort": ("qsort_r bsearch", "tsearch"),
    "search": ("hsearch_r tdestroy lfind", "qsort"),
    "time": ("clock_gettime localtime_r mktime nanosleep strftime", "utime"),
    "stdio": (
        "__printf_chk __isoc99_sscanf fopen64 fdopen freopen fgets_unlocked fgetpos64 __overflow",
        "fsopen fts_open fgetpwent open",
    ),
    "wide": ("mbrtowc wcslen iswspace fgetwc c32rtomb iconv", "strlen"),
    "thread": ("pthread_mutex_lock sem_post mtx_lock call_once", "semop"),
    "errno": ("__errno_location __xpg_strerror_r perror", "ferror"),
    "math": ("rand_r drand48 arc4random ldexp __isnan", "getrandom"),
    "locale": ("setlocale uselocale nl_langinfo dcgettext", "localtime"),
    "io": ("__read_chk __open64_2 pwrite64 fstat64 epoll_wait fdatasync", "fread fts_read msync"),
    "network": ("accept4 __recv_chk getaddrinfo htons", "sendfile"),
    "process": ("vfork execvp posix_spawnp sigaction signal dlopen", "signbit"),
}


@pytest.mark.parametrize("group", GROUPS)
def test_group(group):
    exports = {plain_name(each.name) for each in open_elf(system_library("libc.so.6")).exports}
    matches = {glob: matching(exports, glob) for glob in GROUPS[group].split()}
    assert [glob for glob, names in matches.items() if not names] == []
    members, others = ({*map(plain_name, names.split())} for names in EXAMPLES[group])
    assert members | others <= exports
    assert (members | others) & set().union(*matches.values()) == members
