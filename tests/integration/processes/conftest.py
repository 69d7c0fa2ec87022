"""A checkout whose `bpfsee doctor` only launches, so that launching is tested without tracing."""

import os
import re
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

import click
import msgspec
import pytest
import system_calls

ROOT = Path(__file__).parents[3]

LAUNCHER = """
import sys
import click
from bpfsee.processes.launch import Child, Launch, pass_on
from bpfsee.processes.privileges import as_caller, ensure_root

@click.command()
@click.option("--root", is_flag=True)
@click.option("--user")
@click.option("-o")
@click.argument("argv", nargs=-1)
def command(root, user, o, argv):
    if root:
        ensure_root("testing")
    if o:
        with as_caller():
            open(o, "w").close()
    with Child(Launch(argv, user=user)) as child:
        child.start()
        ended = child.wait()
        click.echo(f"report: {ended} interrupted={child.interrupted}", err=True)
    pass_on(ended)
"""


@pytest.fixture(scope="session")
def checkout(public_dir):
    """Set up already, and usable by every user wherever the real checkout is."""
    root = public_dir / "a checkout"
    for name in ("bpfsee", "scripts"):
        shutil.copytree(ROOT / name, root / name)
    (root / "bpfsee/commands/doctor.py").write_text(LAUNCHER)
    # The system's Python, if it is this version: other users may be barred from a private one.
    python = (
        shutil.which("python{}.{}".format(*sys.version_info), path="/usr/bin") or sys.executable
    )
    subprocess.run([python, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    site = next(root.glob(".venv/lib/python3*/site-packages"))
    for package in (click, msgspec, system_calls):
        shutil.copytree(Path(package.__file__).parent, site / package.__name__)
    (site / "checkout.pth").write_text(str(root))
    (root / ".venv/.run-ready").touch()
    subprocess.run([root / "scripts/bpfsee", "doctor", "true"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    return root


@pytest.fixture(scope="session")
def launcher(checkout):
    return [str(checkout / "scripts/bpfsee"), "doctor"]


class Terminal:
    """An interactive shell on a pseudo-terminal."""

    def __init__(self, prefix):
        self.master, slave = os.openpty()
        shell = ["bash", "--norc", "--noediting", "-i"]
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *prefix, "env", "--default-signal", *shell],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env={"PATH": "/usr/bin:/usr/sbin", "PS1": "prompt> ", "HISTFILE": ""},
            cwd="/",
        )
        os.close(slave)
        self.unread = ""
        self.expect("prompt> ")

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 20
        while not (match := re.search(pattern, self.unread)):
            left = max(0, deadline - time.monotonic())
            assert select.select([self.master], [], [], left)[0], (pattern, self.unread)
            self.unread += os.read(self.master, 4096).decode(errors="replace")
        self.unread = self.unread[match.end() :]
        return match


@pytest.fixture
def terminal():
    opened = []

    def open_terminal(prefix=()):
        opened.append(Terminal(prefix))
        return opened[-1]

    yield open_terminal
    for each in opened:
        os.close(each.master)
        each.process.wait(20)


@pytest.fixture(scope="session")
def as_user(public_dir):
    """as_user(RULE) is a command prefix: be user 54321, who exists only in a mount namespace."""
    if os.geteuid() != 0 or not shutil.which("sudo"):
        pytest.skip("making a user for sudo needs root and sudo")
    folder = public_dir / "etc"
    folder.mkdir()
    password = "$5$bpfsee$qUccw/h2IluyP6lH9PjQUKlClwrjYadOzlLiJnkTeG7"  # "sesame"
    files = {
        "passwd": "root:x:0:0::/root:/bin/sh\ntester:x:54321:54321::/home/tester:/bin/sh\n",
        "group": "root:x:0:\ntester:x:54321:\nextra:x:54322:tester\n",
        "shadow": f"root:*:19000::::::\ntester:{password}:19000::::::\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)

    def prefix(rule="NOPASSWD: ALL"):
        sudoers = folder / re.sub(r"\W", "_", rule)
        defaults = "env_reset, use_pty, !fqdn, !lecture, !syslog, timestamp_timeout=0"
        sudoers.write_text(f"Defaults {defaults}\ntester ALL=(ALL:ALL) {rule}\n")
        sudoers.chmod(0o440)
        mounts = "".join(f"mount --bind {folder / name} /etc/{name}; " for name in files)
        script = f'{mounts} mount --bind {sudoers} /etc/sudoers; mount -t tmpfs run /run; exec "$@"'
        user = ["setpriv", "--reuid=54321", "--regid=54321", "--groups=54322,54323"]
        return ["unshare", "-m", "sh", "-ec", script, "sh", *user]

    return prefix
