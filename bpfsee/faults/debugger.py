"""`fault --gdb`: gdb attaches to the thread that waits at its fault."""

import os
import select
import shutil
import signal
from contextlib import ExitStack, closing

from bpfsee.errors import BpfseeError, UsageError
from bpfsee.faults.plan import FaultPlan
from bpfsee.faults.run_folder import RunFolder
from bpfsee.faults.stacks import StackNamer
from bpfsee.faults.state import RawStack, SharedState
from bpfsee.processes.launch import Child, Launch, caller_environment
from bpfsee.results.toolchain import own_frames

_POLL_MS = 20


class Debugger:
    def __init__(self, plan: FaultPlan, launch: Launch, cleanup: ExitStack) -> None:
        if not (plan.rules or plan.stdout_full or "memcpy-overlap" in plan.quirks):
            raise UsageError("--gdb needs a fault to stop at: add --fail, --cut or --stdout-full.")
        if not shutil.which("gdb", path=caller_environment().get("PATH")):
            raise BpfseeError("--gdb needs gdb, which is not on PATH.")
        self._user = launch.user
        # bpfsee gives up its own stdin and stdout when the command starts.
        self._stdin, self._stdout = os.dup(0), os.dup(1)
        cleanup.callback(os.close, self._stdin)
        cleanup.callback(os.close, self._stdout)

    def attend(self, command: Child, folder: RunFolder, state: SharedState) -> None:
        """Returns when gdb has ended, or when the command has ended without meeting the fault."""
        ended = select.poll()
        ended.register(command, select.POLLIN)
        while not state.totals().awaits_debugger:
            if ended.poll(_POLL_MS):
                return
        # The program can write anything to the state, so the process must be one of the run's.
        for fault in state.stacks()[:1]:
            if folder.is_running(fault.pid):
                argv = _command_line(fault, state.totals().release_address)
                launch = Launch(
                    argv, self._user, stdin=self._stdin, stdout=self._stdout, foreground=False
                )
                with Child(launch) as gdb:
                    gdb.start()
                    gdb.wait()
                if not state.totals().release_address and folder.is_running(fault.pid):
                    os.kill(fault.pid, signal.SIGCONT)
        state.end_waiting()


def _command_line(fault: RawStack, release_address: int) -> tuple[str, ...]:
    if release_address:  # The shim waits for this byte, and then traps.
        attached = fault.pid
        commands = [f"with language c -- set variable *(char *) {release_address} = 1", "continue"]
    else:  # The supervisor has stopped the process, and left.
        attached = fault.tid
        commands = ["handle SIGSTOP SIGCONT nostop noprint nopass", f"shell kill -CONT {fault.pid}"]
    with closing(StackNamer()) as namer:
        own = own_frames(namer.stack(fault))
    commands.append("backtrace")
    if own and (name := own[0].function) and name.isidentifier():
        commands.append(f"frame function {name}")
    options = (word for command in commands for word in ("-ex", command))
    return ("gdb", "-q", "-p", str(attached), *options)
