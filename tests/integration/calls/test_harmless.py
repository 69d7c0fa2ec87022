"""A traced program behaves as it does untraced, and nobody else notices."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.kernel

BPFSEE = [sys.executable, "-m", "bpfsee"]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def untraced(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_fragile_control_flow(profile, workload, build):
    command = [workload("calls_fragile"), "/bin/true", workload("calls_tree", "-static")]
    seen, plain = profile("--", *command), untraced(*command)
    assert "destructor ran" in plain.stdout
    assert sorted(seen.process.stdout.splitlines()) == sorted(plain.stdout.splitlines())
    assert seen.process.returncode == plain.returncode == 0
    assert (seen["qsort"]["calls"], seen.calls("longjmp"), seen.calls("siglongjmp")) == (
        42,
        100,
        100,
    )
    assert re.search("missing from their function's time.*qsort", seen.gaps)


@pytest.mark.parametrize("tool", ["calls", "leaks"])
def test_unwinding_passes_through_traced_functions(result_of, build, tool):
    program = build("unwinds_through", "-fnon-call-exceptions")
    plain = untraced(program)
    assert plain.stdout.startswith("5 destructors ran") and plain.stdout.count("frames deep") == 2
    assert result_of(tool, "--", program)[1].stdout == plain.stdout


@pytest.mark.parametrize("arguments", [[], ["on a higher stack"]])
def test_signal_handlers_inside_calls(profile, workload, arguments):
    seen = profile("--", workload("calls_signals"), *arguments)
    assert seen.process.returncode == 0
    assert seen["memcpy"]["calls"] == seen["wmemcpy"]["calls"] == int(seen.process.stdout)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_sanitizers(profile, workload, sanitizer):
    program = workload("calls_families", f"-fsanitize={sanitizer}")
    seen, plain = profile("--", program), untraced(program)
    if plain.returncode:
        pytest.skip(f"the sanitizer doesn't run here: {plain.stderr[:200]}")
    assert (seen.process.returncode, seen.process.stderr) == (0, plain.stderr)
    assert seen.announced == type(seen.announced)(plain.stdout.splitlines())
    # One that the sanitizer passes on, and one that it leaves alone.
    assert (seen["mktime"]["calls"], seen["hsearch"]["calls"]) == (3, 7)
    assert seen.result["complete"], seen.gaps


def test_go(profile, build):
    seen = profile("--", "sh", "-c", f"{build('calls_cgo')} && {build('calls_pure')}")
    assert (seen.process.returncode, seen.process.stderr) == (0, "done\n")
    assert seen["strcspn"]["calls"] >= 800
    assert re.search("(use no C library|can't enter programs).*calls_pure", seen.gaps)


@needs("gdb")
def test_gdb_as_the_target(probes, workload):
    steps = ["break main", "run", "break qsort", "continue", "bt", "finish", "delete"]
    steps += ["break strdup", "continue", "bt", "delete", "handle SIGUSR1 noprint", "continue"]
    command = ["gdb", "-nx", "-batch", "-readnever", *(f"-ex={step}" for step in steps)]
    command.append(workload("calls_families"))
    seen, plain = probes("-e", "qsort,strdup,strlen", "--", *command), untraced(*command)

    def story(process):
        text = re.sub(r"0x\w+|(process|LWP) \d+", "", process.stdout)
        return re.findall(r"^#.*|Breakpoint.*|exited normally", text, re.MULTILINE)

    assert "exited normally" in plain.stdout
    assert story(seen.process) == story(plain)


@needs("strace")
def test_strace_as_the_target(probes, workload):
    command = ["strace", "-qq", workload("calls_families")]
    seen, plain = probes("--process", "calls_families", "--", *command), untraced(*command)
    assert sorted(seen.process.stdout.split()) == sorted(plain.stdout.split())
    assert "started by a debugger" in seen.gaps and not seen.result["complete"]

    def system_calls(process):
        return set(re.findall(r"^[\w-]+", process.stderr, re.MULTILINE)) - {"futex"}

    assert system_calls(seen.process) == system_calls(plain)


def test_bystanders_and_the_death_of_bpfsee(tmp_path):
    def breakpoints_in(pid):
        """The kernel writes each into a private copy of its page."""
        with open(f"/proc/{pid}/smaps") as maps:
            code = re.findall(r"r-xp.*lib[cm]\.so.*\n(?:.*\n)*?Anonymous: +(\d+)", maps.read())
        assert code
        return sum(map(int, code))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    script = 'echo $$; read line; ls / | wc -l > /dev/null && echo "$line"'
    with subprocess.Popen([*BPFSEE, "calls", "--", "sh", "-c", script], **pipes) as tracer:
        pid = int(tracer.stdout.readline())
        with subprocess.Popen(["sh", "-c", "echo; read line"], **pipes) as bystander:
            bystander.stdout.readline()
            assert breakpoints_in(pid) > 0
            assert breakpoints_in(bystander.pid) == breakpoints_in(os.getpid()) == 0
        tracer.send_signal(signal.SIGKILL)
        tracer.wait()
        assert tracer.communicate("alive\n", timeout=60)[0] == "alive\n"


@pytest.mark.parametrize("option", ["--wait-all", "--count-only"])
def test_descendants_that_outlive_the_command(option, tmp_path):
    """SIGHUP ends the wait for them."""
    report = tmp_path / "result.json"
    waits = "while grep -q 'State:.[^Z]' /proc/$$/status; do :; done"
    script = f"exec 3<&0; ({waits}; echo gone; read line <&3) 2>/dev/null &"
    command = [*BPFSEE, "calls", "-e", "strlen", option, "-o", report, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tracer:
        assert tracer.stdout.readline() == b"gone\n"
        if option == "--wait-all":
            assert tracer.poll() is None
            tracer.send_signal(signal.SIGHUP)
        assert tracer.wait(60) == 0
    assert "processes outlived the command" in report.read_text()


def test_an_exec_while_other_threads_fork(profile, build):
    seen = profile("--", build("forks_and_execs", "-static"), "/bin/echo", "done", timeout=25)
    assert (seen.process.returncode, seen.process.stdout) == (0, "done\n")
