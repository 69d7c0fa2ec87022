"""Where reports go: files, pipes, the live screen and the metrics server."""

import errno
import fcntl
import json
import os
import pty
import re
import shutil
import socket
import struct
import subprocess
import termios
import time
import urllib.parse
import urllib.request

import pytest
from unit.results import made_up

from bpfsee.errors import BpfseeError
from bpfsee.files import destination
from bpfsee.reporters.formats import render
from bpfsee.reporters.options import OutputOptions
from bpfsee.results.calls import CallsResult, FunctionRow
from bpfsee.results.codec import decode, encode

RESULT = made_up.calls()
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def sink(path=None, launched=False, format=None, **options):
    paths, formats = (str(path),) if path else (), (format,) if format else ()
    return OutputOptions("calls", paths, formats, **options).open(launched)


def write(path=None, launched=False, **options):
    with sink(path, launched, **options) as opened:
        opened.write(RESULT)


def test_the_report_keeps_off_a_launched_commands_stdout(capfd):
    write(launched=True)
    out, err = capfd.readouterr()
    assert (out, "qsort" in err) == ("", True)
    write()
    assert capfd.readouterr() == (err, "")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing/a.json", "No such file"), (".", "Is a directory"), ("new/", "No such file")],
)
def test_an_unwritable_file_is_refused_before_tracing(tmp_path, name, cause):
    with pytest.raises(BpfseeError, match=cause):
        sink(f"{tmp_path}/{name}")


def test_an_unfitting_extension_is_refused(tmp_path):
    with pytest.raises(BpfseeError, match="doesn't fit a hunt result"):
        OutputOptions("hunt", (str(tmp_path / "a.pprof"),)).open(True)


def test_a_file_is_untouched_until_the_report_is_whole(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "a.JSON").symlink_to("real")
    with sink(tmp_path / "a.JSON") as opened, sink(tmp_path / "never.json"):
        assert sorted(os.listdir(tmp_path)) == ["a.JSON", "real"]
        assert (tmp_path / "real").read_text() == "old"
        opened.write(RESULT)
    assert (tmp_path / "real").read_bytes() == encode(RESULT)
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_full_disk_loses_neither_the_old_file_nor_the_result(tmp_path, monkeypatch):
    def fill_up(fd, data):
        os.write(fd, data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(destination, "_write_all", fill_up)
    (tmp_path / "a.html").write_text("old")
    with pytest.raises(BpfseeError, match="No space left") as raised:
        write(tmp_path / "a.html")
    (rescued,) = set(tmp_path.iterdir()) - {tmp_path / "a.html"}
    assert f"bpfsee report {rescued}" in str(raised.value)
    assert decode(rescued.read_bytes()) == RESULT
    assert (tmp_path / "a.html").read_text() == "old"


def test_devices_and_fifos_are_written_and_not_replaced(tmp_path, capfd):
    write("/dev/null")
    os.write(1, b"the program's line\n")
    write("/dev/stdout", format="json")
    assert capfd.readouterr().out.encode() == b"the program's line\n" + encode(RESULT)
    os.mkfifo(tmp_path / "fifo")
    with subprocess.Popen(["cat", tmp_path / "fifo"], stdout=subprocess.PIPE) as reader:
        write(tmp_path / "fifo", format="json")
        assert reader.stdout.read() == encode(RESULT)


def test_a_format_without_gaps_tells_them_on_stderr(tmp_path, capfd):
    write(tmp_path / "a.csv")
    assert "gap: parse outlived the command" in capfd.readouterr().err


@pytest.mark.parametrize("updates", [0, 2])
def test_intervals_off_a_terminal_are_json_lines(tmp_path, updates):
    (tmp_path / "out").write_text("from an earlier run\n")
    with sink(tmp_path / "out", interval=1) as opened:
        for _ in range(updates):
            opened.update(RESULT)
        opened.write(RESULT)
    assert (tmp_path / "out").read_bytes() == encode(RESULT) * (updates + 1)


def test_a_metrics_file_is_replaced_at_each_interval(tmp_path):
    with sink(tmp_path / "a.prom", interval=1) as opened:
        opened.update(made_up.calls("first"))
        opened.update(made_up.calls("second"))
        text = (tmp_path / "a.prom").read_text()
    assert "second" in text and "first" not in text


def test_tracing_a_running_process_ends_when_the_reader_does():
    reader, writer = os.pipe()
    os.close(reader)
    with sink(f"/dev/fd/{writer}") as opened, pytest.raises(BpfseeError, match="nothing reads"):
        opened.update(RESULT)
    os.close(writer)


def test_the_live_screen_fits_and_is_restored_after_an_error(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    result = made_up.calls()
    result.functions += [FunctionRow(names=[f"f{i}"], library="c", calls=i) for i in range(99)]
    with pytest.raises(KeyboardInterrupt), sink(os.ttyname(terminal)) as opened:
        opened.update(result)
        raise KeyboardInterrupt
    text = ""
    while not text.endswith("\x1b[?1049l"):
        text += os.read(controller, 65536).decode()
    os.close(terminal)
    os.close(controller)
    assert text.startswith("\x1b[?1049h")
    assert not re.search(r"\x1b\[\d+m", text)
    lines = [re.sub(r"\x1b(\[[?\d]*)?\w", "", row) for row in text.split("\x1b[K")[1:]]
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert lines[4].split()[:3] == ["memcpy/memmove", "500,000", "1,000,000"]


def test_listen_serves_the_latest_and_prints_no_updates(capfd):
    with sink(listen=("127.0.0.1", 0)) as opened:
        url = re.search(r"http://127.0.0.1:(\d+)/metrics", capfd.readouterr().err)
        assert opened.default_interval
        for name in ("first", "second"):
            opened.update(made_up.calls(name))
            assert f'function="{name}"' in DIRECT.open(url[0]).read().decode()
        with pytest.raises(BpfseeError, match="already in use"):
            sink(listen=("127.0.0.1", int(url[1])))
    assert capfd.readouterr().out == ""


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
def test_prometheus_scrapes_it(tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    query = urllib.parse.urlencode({"query": 'bpfsee_calls_total{function="qsort"}'})
    with sink(listen=("127.0.0.1", 0)) as opened:
        opened.update(made_up.calls(made_up.HOSTILE))
        target = re.search(r"127.0.0.1:\d+", capfd.readouterr().err)[0]
        job = {
            "job_name": "a",
            "scrape_interval": "200ms",
            "static_configs": [{"targets": [target]}],
        }
        (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
        options = ["--config.file=config", "--storage.tsdb.path=data"]
        command = ["prometheus", *options, f"--web.listen-address={address}"]
        with subprocess.Popen(command, cwd=tmp_path) as server:
            found, deadline = [], time.monotonic() + 60
            try:
                while not found and time.monotonic() < deadline and server.poll() is None:
                    time.sleep(0.2)
                    try:
                        answer = DIRECT.open(f"http://{address}/api/v1/query?{query}")
                    except OSError:
                        continue  # still starting
                    found = json.load(answer)["data"]["result"]
            finally:
                server.kill()
    assert [series["value"][1] for series in found] == ["2"]


def test_a_metrics_file_keeps_its_labels_from_one_interval_to_the_next(tmp_path):
    def written(count):
        rows = [FunctionRow(names=[f"f{i}"], library="c", calls=i + 1) for i in range(count)]
        opened.update(CallsResult(functions=rows))
        return set(re.findall('function="(.*?)"', (tmp_path / "a.prom").read_text()))

    with sink(tmp_path / "a.prom", interval=1) as opened:
        assert written(10) < written(1000)


def test_gaps_stay_out_of_the_report_when_stderr_is_closed(capfd, monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    write(format="csv")
    assert capfd.readouterr().out == render(RESULT, "csv").decode()
