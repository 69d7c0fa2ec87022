"""A launched program inherits just what it would if it were run directly."""

import os
import random
import subprocess

import pytest

# Each runs in bash, and ends by replacing itself with the rest of the command line.
CALLERS = {
    "plain": 'exec "$@"',
    "no environment": 'exec env -i "$@"',
    "odd variables": r"""exec env -i Z=1 a.b=c $'N=a\nb\xff' LC_ALL=x PWD=/no SHLVL=7 IFS=x root=r \
        'BASH_FUNC_f%%=() { :; }' PYTHONHOME=/no PYTHONPATH=. PATH=/usr/bin OLDPWD=/no "$@" """,
    "empty locale": 'exec env -i LC_ALL= PATH=/usr/bin "$@"',
    "large environment": 'for n in A B C D; do export $n=$(printf %0120000d 0); done; exec "$@"',
    "descriptors": 'exec "$@" 0</etc/os-release 3</bin/sh 4</bin/cat 9</bin/ls 10</bin/sh 300<&3',
    "closed descriptors": 'exec "$@" <&- 2>&-',
    "signals": 'exec env --ignore-signal=HUP,INT,PIPE,CHLD --block-signal=USR1,TERM "$@"',
    "limits": 'umask 007; ulimit -n 500; ulimit -Sf 9999; ulimit -Ss 4096; cd /usr; exec "$@"',
}


def inherited(command, **options):
    ran = subprocess.run(command, capture_output=True, timeout=60, **{"cwd": "/", **options})
    assert ran.returncode == 0, ran.stderr
    assert b"\numask " in ran.stdout
    # sudo takes the hard limit on core files to 0, and root in a container can't undo that.
    return [line for line in ran.stdout.splitlines() if not line.startswith(b"limit 4 ")]


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("through_sudo", [False, True])
def test_program_inherits_the_same(name, through_sudo, launcher, build, request):
    user = request.getfixturevalue("as_user")() if through_sudo else []
    caller = [*user, "bash", "-c", CALLERS[name], "bash"]
    program = [build("inherited"), "", "--help", "a b", b"\xff\n", "$HOME", "--", "*"]
    options = ["--root"] if through_sudo else []
    direct = inherited([*caller, *program])
    assert inherited([*caller, *launcher, *options, "--", *program]) == direct


@pytest.mark.parametrize("seed", range(4))
def test_random_environment_arrives_unchanged(seed, checkout, build):
    choose = random.Random(seed)

    def word():
        return bytes(choose.choices(range(1, 256), k=choose.randrange(1, 20)))

    environment = {word().replace(b"=", b"_"): word() for _ in range(30)}
    program = [build("inherited"), *(word() for _ in range(5))]
    python = [checkout / ".venv/bin/python", "-m", "bpfsee"]
    start = [checkout / "scripts/bpfsee"] if seed % 2 else python
    launched = inherited([*start, "doctor", "--", *program], env=environment)
    assert launched == inherited(program, env=environment)


@pytest.mark.parametrize("through_sudo", [False, True])
def test_the_largest_environment_is_taken(through_sudo, launcher, build, request):
    user = request.getfixturevalue("as_user")() if through_sudo else []
    options = ["--root"] if through_sudo else []
    fullest = [*user, build("fullest_environment")]
    lines = inherited([*fullest, *launcher, *options, "--", build("inherited")])
    variables = [line for line in lines if line.startswith(b"variable ")]
    assert sum(map(len, variables)) > 2_000_000
    assert variables[:5] == [b"variable " + each for each in (b"A=1", b"A=2", b"bare", b"", b"=x")]


def test_ignored_sigchld_is_inherited_and_loses_no_status(checkout, build):
    caller = ["env", "--ignore-signal=CHLD"]
    launcher = [checkout / ".venv/bin/python", "-m", "bpfsee", "doctor", "--"]
    assert b"ignored 17" in inherited([*caller, *launcher, build("inherited")])


@pytest.mark.parametrize(
    ("content", "mode", "status", "said"),
    [
        (b"echo $0 $1; exit 7\n", 0o755, 7, "./program argument"),
        (b"", 0o755, 0, ""),
        (b"#!/bin/sh\nexit 3\n", 0o644, 126, "Permission denied"),
        (b"\x01\x00binary", 0o755, 126, "Exec format error"),
        (b"#!/bin/sh\r\n", 0o755, 127, r"interpreter ('/bin/sh\r') is missing"),
    ],
)
def test_files_run_as_a_shell_runs_them(content, mode, status, said, launcher, tmp_path):
    (tmp_path / "program").write_bytes(content)
    (tmp_path / "program").chmod(mode)
    command = [*launcher, "--", "./program", "argument"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == status
    assert said in ran.stdout + ran.stderr


@pytest.mark.parametrize(
    ("name", "status"), [("no-such-command", 127), ("", 127), ("/no/such", 127), ("/usr", 126)]
)
def test_command_that_cannot_run_gets_one_line(name, status, launcher):
    ran = subprocess.run([*launcher, "--", name], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (status, 1)
    assert repr(name) in ran.stderr


def test_script_works_through_a_link_and_says_nothing(checkout, tmp_path):
    os.symlink(checkout / "scripts/bpfsee", tmp_path / "link")
    (tmp_path / "click.py").write_text("raise SystemExit('imported from the current folder')")
    odd = {"LC_ALL": "not installed", "BASH_ENV": "click.py", "SHELLOPTS": "xtrace"}
    command = ["./link", "--version"]
    ran = subprocess.run(command, cwd=tmp_path, env=odd, capture_output=True, text=True)
    assert (ran.stdout.split()[:2], ran.stderr) == (["bpfsee,", "version"], "")


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [("leaks -- mkdir -p a", False), ("leaks -d 1 -p 7", True), ("calls --engine probes ls", True)],
)
def test_script_asks_for_bcc_only_where_no_other_engine_serves(checkout, arguments, wanted):
    script = (
        f". ./setup.sh; has_bcc() {{ false; }}; find_missing_packages {arguments}; echo $missing"
    )
    missing = subprocess.check_output(["sh", "-c", script], cwd=checkout / "scripts", text=True)
    assert ("python3-bpfcc" in missing) == wanted
