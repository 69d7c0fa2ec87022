"""Servers on loopback, and the load on them."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.running import background, run

Server = tuple[list[str], Callable[[], float]]  # bpfsee's target, and requests a second

_SECONDS = 2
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
    load += ["-t", "set", "-r", "10000", "-n", "150000"]

    def requests() -> float:
        return float(run(load).output.splitlines()[-1].split(",")[1].strip('"'))

    with background([*_SERVER_CPU, "redis-server", *settings], b"Ready to accept") as pid:
        yield ["-p", str(pid)], requests


@contextlib.contextmanager
def nginx(scratch: Path) -> Iterator[Server]:
    port, settings = _free_port(), scratch / "nginx.conf"
    settings.write_text(_NGINX.format(folder=scratch, port=port))
    load = [*_LOAD_CPU, "wrk", "-t1", "-c32", f"-d{_SECONDS}", f"http://127.0.0.1:{port}/"]
    with background(
        [*_SERVER_CPU, "nginx", "-e", "stderr", "-c", settings], b"start worker process "
    ) as pid:
        yield ["-p", str(pid), "--children"], lambda: run(load).number_after("Requests/sec:")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port
