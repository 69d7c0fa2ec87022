"""Servers on loopback, and the load on them."""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.running import background, run
from bpfsee.processes import procfs
from bpfsee.processes.running import cgroup_mounts


class Server(NamedTuple):
    pid: int
    requests: Callable[[], float]  # a second


_SECONDS = 1
# Left to the scheduler, the two sometimes share a CPU, and the rate jumps from run to run.
_SERVER_CPU, _LOAD_CPU = (
    ["taskset", "-c", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[:2]
)
_NGINX = """
daemon off; worker_processes 1; pid {folder}/nginx.pid; error_log stderr notice;
events {{}}
http {{ access_log off; server {{ listen 127.0.0.1:{port}; return 200 hello; }} }}
"""


@contextlib.contextmanager
def redis(scratch: Path) -> Iterator[Server]:
    port = str(_free_port())
    settings = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", str(scratch)]
    load = [*_LOAD_CPU, "redis-benchmark", "-h", "127.0.0.1", "-p", port, "--csv"]
    load += ["-t", "set", "-r", "10000", "-n", "100000"]

    def requests() -> float:
        return float(run(load).output.splitlines()[-1].split(",")[1].strip('"'))

    with background([*_SERVER_CPU, "redis-server", *settings], b"Ready to accept") as pid:
        yield Server(pid, requests)


@contextlib.contextmanager
def nginx(scratch: Path) -> Iterator[Server]:
    port, settings = _free_port(), scratch / "nginx.conf"
    settings.write_text(_NGINX.format(folder=scratch, port=port))
    load = [*_LOAD_CPU, "wrk", "-t1", "-c32", f"-d{_SECONDS}", f"http://127.0.0.1:{port}/"]
    with background(
        [*_SERVER_CPU, "nginx", "-e", "stderr", "-c", settings], b"start worker process "
    ) as pid:
        yield Server(pid, lambda: run(load).number_after("Requests/sec:"))


@contextlib.contextmanager
def memcached(scratch: Path) -> Iterator[Server]:
    port = str(_free_port())
    settings = ["-l", "127.0.0.1", "-p", port, "-U", "0", "-t", "4", "-u", "root"]
    load = [*_LOAD_CPU, "memcaslap", "-s", f"127.0.0.1:{port}", "-T1", "-c32", "-x", "100000"]

    def requests() -> float:
        return float(run(load).output.rpartition("TPS:")[2].split()[0])

    with background([*_SERVER_CPU, "memcached", *settings]) as pid:
        while procfs.live_thread(pid) and not _is_listening(int(port)):
            time.sleep(0.01)
        yield Server(pid, requests)


@contextlib.contextmanager
def own_cgroup(server: Server) -> Iterator[Path]:
    """Has the server and its workers in it meanwhile."""
    root = Path(cgroup_mounts()[0])
    home = root / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    folder = Path(tempfile.mkdtemp(prefix="bpfsee-bench-", dir=root))
    try:
        for pid in (server.pid, *procfs.descendants([server.pid])):
            (folder / "cgroup.procs").write_text(str(pid))
        yield folder
    finally:
        for member in (folder / "cgroup.procs").read_text().split():
            (home / "cgroup.procs").write_text(member)
        folder.rmdir()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port
