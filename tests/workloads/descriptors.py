"""Moves bytes through files, pipes and sockets, and prints [read, written] for each name."""

import ctypes
import json
import os
import socket
import struct
import sys

expected = {}
folder = os.path.realpath(sys.argv[1])


def expect(name, read, written):
    before = expected.get(name, (0, 0))
    expected[name] = before[0] + read, before[1] + written


def create(name):
    return os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT)


def endpoint(address):
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def connection(kind, end):
    return f"{kind} {endpoint(end.getsockname())} -> {endpoint(end.getpeername())}"


def reused_numbers():
    for size in range(1, 40):
        os.mkdir(f"{folder}/{size}")
        fd = create(f"{size}/same")
        os.write(fd, b"x" * size)
        os.close(fd)
        os.unlink(f"{folder}/{size}/same")
        os.rmdir(f"{folder}/{size}")
        expect(f"{folder}/{size}/same", 0, size)


def renamed_folder():
    os.mkdir(f"{folder}/before")
    for name in ("before", "after"):
        os.rename(f"{folder}/before", f"{folder}/{name}")
        fd = create(f"{name}/file")
        os.write(fd, name.encode())
        os.close(fd)
        expect(f"{folder}/{name}/file", 0, len(name))


def duplicated_and_inherited():
    first, second = create("first"), create("second \x1b[31m")
    os.write(os.dup(first), b"12")
    os.dup2(second, first)
    os.write(first, b"345")
    if not os.fork():
        os.writev(first, [b"67", b"89"])
        os._exit(0)
    os.wait()
    expect(f"{folder}/first", 0, 2)
    expect(f"{folder}/second \x1b[31m", 0, 7)


def long_path():
    deep = "/".join(["d" * 200] * 15)
    os.makedirs(f"{folder}/{deep}")
    os.write(create(f"{deep}/file"), b"x")
    expect(f"{folder}/{deep}/file", 0, 1)


def copies():
    source, copy = create("source"), create("copy")
    os.pwrite(source, b"x" * 100, 0)
    os.sendfile(copy, source, 0, 30)
    os.copy_file_range(source, copy, 20, 0)
    out, into = os.pipe()
    os.splice(source, into, 5)
    os.read(out, 100)
    expect(f"{folder}/source", 55, 100)
    expect(f"{folder}/copy", 0, 50)
    expect(os.readlink(f"/proc/self/fd/{out}"), 5, 5)


def pathless():
    os.eventfd_write(os.eventfd(0), 1)
    os.write(os.memfd_create("scratch"), b"abc")
    os.write(os.open(os.devnull, os.O_WRONLY), b"abcd")
    expect("anon_inode:[eventfd]", 0, 8)
    expect("memfd:scratch", 0, 3)
    expect("/dev/null", 0, 4)


def tcp(family, host):
    with socket.create_server((host, 0), family=family) as listener:
        expect(f"tcp {endpoint(listener.getsockname())} (listening)", 0, 0)
        for size in range(1, 6):
            with socket.socket(family) as client:
                client.connect(listener.getsockname())
                with listener.accept()[0] as server:
                    client.send(b"x" * size)
                    server.recv(100, socket.MSG_PEEK)
                    server.recv(100)
                    expect(connection("tcp", client), 0, size)
                    expect(connection("tcp", server), size, 0)


def udp():
    server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 0))
    client.connect(server.getsockname())
    data = ctypes.create_string_buffer(7)
    part = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(data), len(data)))
    message = struct.pack("PIPNPNi4xI4x", 0, 0, ctypes.addressof(part), 1, 0, 0, 0, 0)
    messages, libc = ctypes.create_string_buffer(message * 3), ctypes.CDLL(None)
    assert libc.sendmmsg(client.fileno(), messages, 3, 0) == 3
    assert libc.recvmmsg(server.fileno(), messages, 2, 0, None) == 2
    expect(connection("udp", client), 0, 21)
    expect(f"udp {endpoint(server.getsockname())}", 14, 0)


def unix(address):
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
        listener.bind(address)
        listener.listen()
        client.connect(address)
        client.send(b"hello")
        with listener.accept()[0] as server:
            server.recv(3)
        shown = address.replace("\0", "@")
        expect(f"unix {shown} (listening)", 0, 0)
        expect(f"unix {shown}", 3, 0)
        expect(f"unix:[{os.fstat(client.fileno()).st_ino}] -> {shown}", 0, 5)


os.chdir(folder)
for case in (reused_numbers, renamed_folder, duplicated_and_inherited, long_path, copies, pathless):
    case()
tcp(socket.AF_INET, "127.0.0.1")
if os.path.exists("/proc/net/if_inet6") and open("/proc/net/if_inet6").read():  # noqa: SIM115
    tcp(socket.AF_INET6, "::1")
udp()
unix("server.sock")
unix(f"\0bpfsee-test-{os.getpid()}")
print(json.dumps(expected))
