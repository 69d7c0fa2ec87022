"""What sock_diag adds to the names of sockets."""

import contextlib
import os
import socket

import pytest

from bpfsee.processes.sockets import Socket, look_up

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="entering a namespace needs root")


def test_unix_names_are_spelled_as_the_kernel_side_has_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = f"bpfsee-{os.getpid()}"
    spellings = {f"\0{own}": f"@{own}", f"\0{own}\0b": f"@{own}@b", "é\udcff": "é\udcff"}
    with contextlib.ExitStack() as cleanup:
        unsettled, expected = {}, {}
        for address, spelling in spellings.items():
            bound = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            bound.bind(os.fsencode(address))
            inode = os.fstat(bound.fileno()).st_ino
            unsettled[inode] = Socket(inode, bound.family, bound.type, 0)
            expected[inode] = f"unix {spelling}"
        assert {each.inode: str(each) for each in look_up(unsettled, [os.getpid()])} == expected
