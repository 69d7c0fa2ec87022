"""Root is for the tracer alone."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, cwd="/", timeout=60)


@pytest.fixture
def home(public_dir):
    folder = tempfile.mkdtemp(dir=public_dir)
    os.chown(folder, 54321, 54321)
    return Path(folder)


@pytest.fixture(params=["bpfsee calls sudo", "sudo calls bpfsee"])
def with_root(request, as_user, launcher):
    sudo = ["sudo"] if request.param.startswith("sudo") else []
    return [*as_user(), *sudo, *launcher, "--root"]


def test_program_and_report_are_the_users(with_root, home):
    ran = run(*with_root, "-o", home / "report", "--", "sh", "-c", "id -un; id -Gn; exit 1")
    assert ran.returncode == 1
    assert ran.stdout.startswith("tester\ntester extra")
    owner = (home / "report").stat()
    assert (owner.st_uid, owner.st_gid) == (54321, 54321)


def test_user_root_overrides(with_root):
    assert run(*with_root, "--user", "root", "--", "id", "-u").stdout == "0\n"


def test_link_to_a_file_of_roots_is_refused(with_root, home):
    (home / "precious").write_text("kept")
    (home / "precious").chmod(0o664)
    (home / "report").symlink_to("precious")
    ran = run(*with_root, "-o", home / "report", "--", "true")
    assert (ran.returncode, (home / "precious").read_text()) == (125, "kept")
    assert "Permission denied" in ran.stderr


def test_plain_sudo_gives_the_program_its_users_home(as_user, launcher):
    ran = run(*as_user(), "sudo", *launcher, "--", "printenv", "HOME", "USER")
    assert ran.stdout == "/home/tester\ntester\n"


def test_without_a_terminal_there_is_no_prompt(as_user, launcher):
    ran = run(*as_user("ALL"), *launcher, "--root", "--", "echo", "ran")
    assert (ran.returncode, ran.stdout) == (125, "")
    (line,) = ran.stderr.splitlines()
    assert line.startswith("bpfsee: testing needs root")
    assert "a password is required" in line


def test_at_a_terminal_it_says_why_and_asks(as_user, launcher, terminal):
    shell = terminal(as_user("ALL"))
    program = ["sh", "-c", "echo $(cat) $(id -un) $MINE"]
    shell.type(f"echo piped | MINE=kept {shlex.join([*launcher, '--root', '--', *program])}\n")
    shell.expect(r"testing needs root[\s\S]*password for tester: ")
    shell.type("sesame\n")
    shell.expect("piped tester kept")


def test_another_users_process_is_not_taken_over(as_user, checkout):
    command = [checkout / "scripts/bpfsee", "--take-over-from", f"{os.getpid()}:0", "doctor"]
    ran = run(*as_user(), "sudo", *command)
    assert ran.returncode == 125
    assert "does not belong to the user" in ran.stderr


def test_only_root_may_choose_the_user(as_user, launcher):
    ran = run(*as_user(), *launcher, "--user", "root", "--", "true")
    assert (ran.returncode, "only root" in ran.stderr) == (125, True)
