"""`--by fd`."""

import json
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernel

WORKLOAD = Path(__file__).parents[2] / "workloads" / "descriptors.py"
PYTHON = (sys.executable, "-S", "-u")


def traffic(result):
    return {row["name"]: [row["read_bytes"], row["written_bytes"]] for row in result["descriptors"]}


@pytest.mark.core
def test_names_and_bytes_are_what_the_program_says(syscalls, tmp_path):
    result = syscalls("--by", "fd", "--", *PYTHON, WORKLOAD, tmp_path)
    expected, found = json.loads(result["stdout"]), traffic(result)
    assert {name: found.get(name) for name in expected} == expected
    # Calls from before a socket was connected are under its full name too.
    assert {name for name in found if name.startswith(("tcp", "udp", "unix"))} <= expected.keys()
    assert result["complete"]


def test_many_small_writes(syscalls, tmp_path):
    command = ("dd", "if=/dev/zero", f"of={tmp_path}/out", "bs=1", "count=5000")
    top = syscalls("--by", "fd", "-e", "write", "--", *command)["descriptors"][0]
    assert top["name"] == f"{tmp_path}/out" and top["total_ns"] > 0
    assert top["calls"] == top["writes"] == top["written_bytes"] == 5000


def test_32_bit_socket_calls(syscalls, build):
    result = syscalls("--by", "fd", "--", build("syscall_cases", "-w", "-m32"), "mix")
    moved = [each for name, each in traffic(result).items() if name.startswith("unix:[")]
    assert sorted(moved) == [[0, 3], [1, 0]]


def test_a_full_table_says_so(syscalls):
    result = syscalls("--by", "fd", "--max-rows", 2, "--", "cat", "/etc/passwd", "/etc/group")
    assert "(other)" in traffic(result) and not result["complete"]
    assert sum(written for _, written in traffic(result).values()) == len(result["stdout"].encode())


def test_rows_are_bounded_under_connection_churn(syscalls):
    script = """if True:
        import os, socket
        for _ in range(40_000):
            out, into = os.pipe()
            os.write(into, b"x"), os.close(out), os.close(into)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            print(listener.getsockname()[1])
            for _ in range(50):
                with socket.create_connection(listener.getsockname()) as client:
                    with listener.accept()[0] as server:
                        client.send(b"abc"), server.recv(2)
    """
    result = syscalls("--by", "fd", "--", *PYTHON, "-c", script)
    found, server = traffic(result), f"127.0.0.1:{int(result['stdout'])}"
    assert found[f"tcp {server} -> 127.0.0.1:*"] == [100, 0]
    assert found[f"tcp 127.0.0.1:* -> {server}"] == [0, 150]
    piped = sum(written for name, (_, written) in found.items() if name.startswith("pipe:"))
    assert piped == 40_000 + len(result["stdout"])
    assert result["complete"] and "share rows" in result["notes"][0]


def test_sock_diag_completes_names_in_the_targets_namespace(serve, attached):
    script = """if True:
        import socket, sys
        print("ready")
        input()
        near, far = socket.socketpair()
        near.send(b"abc")
        late = socket.socket()
        late.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        late.bind(("0.0.0.0", 4321))  # the namespace has no interface that is up
        late.listen()
        print("ready")
        input()
    """
    server = serve("unshare", "--net", *PYTHON, "-c", script)
    with attached("--by", "fd", "-e", "sendto,setsockopt", "-p", server.pid) as results:
        server.send("")
    pair, listener = sorted(traffic(results[0]), reverse=True)
    assert re.fullmatch(r"unix:\[\d+\] -> unix:\[\d+\]", pair)
    assert listener == "tcp 0.0.0.0:4321 (listening)"
