"""Debian's redis-server and nginx, on loopback."""

import http.client
import shutil
import socket
import subprocess

import pytest
from integration.attaching.rig import TOOLS, children_of, eventually, free_port, gap

pytestmark = pytest.mark.kernel

NGINX = """daemon off; worker_processes 2; pid pid; error_log stderr; events {}
http { access_log off; server { listen 127.0.0.1:%d; location / { return 200 "hello"; } } }"""


def serve(cleanup, port, *command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    server = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    cleanup.enter_context(server)
    cleanup.callback(server.terminate)

    def is_listening():
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    eventually(is_listening)
    return server


def calls_of(result, name):
    rows = result.get("functions") or result["syscalls"]
    return sum(row["calls"] for row in rows if name in row.get("names", [row.get("name")]))


def test_redis_under_load(cleanup, trace, tmp_path):
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--dir", tmp_path]
    redis = serve(cleanup, port, "redis-server", *options)
    address = ["-h", "127.0.0.1", "-p", str(port)]
    calls = trace("calls", "-p", redis.pid, "-e", "write", "--max-overhead", 0, plain=True)
    syscalls, leaks = trace("syscalls", "-p", redis.pid), trace("leaks", "-p", redis.pid)
    bounded = trace("calls", "-p", redis.pid, plain=True)
    load = ["redis-benchmark", *address, "-q", "-t", "lpush", "-n", "5000"]
    subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
    calls, syscalls, leaks, bounded = (each.last() for each in (calls, syscalls, leaks, bounded))

    assert 5000 <= calls_of(calls, "write") == calls_of(syscalls, "write") < 5010
    assert calls["complete"] and syscalls["complete"]
    assert bounded["complete"] != bool(gap(bounded, "lifted"))
    assert leaks["allocations"] > 5000 and leaks["allocators"] == ["libjemalloc.so.2"]
    assert leaks["totals"]["lost"]["blocks"] == 0 < leaks["totals"]["reachable"]["blocks"]
    assert subprocess.check_output(["redis-cli", *address, "llen", "mylist"]) == b"5000\n"


def test_nginx_and_its_workers(cleanup, trace, tmp_path):
    port = free_port()
    (tmp_path / "conf").write_text(NGINX % port)
    nginx = serve(cleanup, port, "nginx", "-e", "stderr", "-p", tmp_path, "-c", "conf")
    eventually(lambda: len(children_of(nginx.pid)) == 2)
    options = {"calls": ["--max-overhead", 0], "syscalls": [], "leaks": ["--max-overhead", 0]}
    tracers = [trace(t, "-p", nginx.pid, "--children", *options[t], plain=True) for t in TOOLS]
    for _ in range(200):
        client = http.client.HTTPConnection("127.0.0.1", port)
        client.request("GET", "/")
        assert client.getresponse().read() == b"hello"
        client.close()
    calls, leaks, syscalls = (tracer.last() for tracer in tracers)

    assert calls_of(calls, "writev") == calls_of(syscalls, "writev") == 200
    assert leaks["allocations"] >= 200 and leaks["totals"]["lost"]["blocks"] == 0
    assert calls["complete"] and leaks["complete"] and syscalls["complete"]
