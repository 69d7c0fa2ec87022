"""How the functions of the C library say how many bytes they move."""

from collections.abc import Iterable
from typing import NamedTuple

from bpfsee.analysis.calls.options import plain_name


class Volume(NamedTuple):
    """A call's bytes are an argument, its result, or the two multiplied."""

    argument: int = 0
    result: bool = False


VOLUMES = {
    name: volume
    for names, volume in (
        ("memcpy memmove mempcpy memset memcmp memcmpeq memchr memrchr bcopy bcmp", Volume(3)),
        ("memccpy", Volume(4)),
        ("bzero explicit_bzero memmem", Volume(2)),
        ("read pread readv preadv preadv2 preadv64v2 recv recvfrom recvmsg", Volume(result=True)),
        ("write pwrite writev pwritev pwritev2 pwritev64v2", Volume(result=True)),
        ("send sendto sendmsg sendfile splice copy_file_range", Volume(result=True)),
        ("fread fread_unlocked fwrite fwrite_unlocked", Volume(2, result=True)),
        ("__fread_chk __fread_unlocked_chk", Volume(3, result=True)),
    )
    for name in names.split()
}


def volume_of(names: Iterable[str]) -> Volume | None:
    found = (VOLUMES.get(name) or VOLUMES.get(plain_name(name)) for name in names)
    return next(filter(None, found), None)
