"""Runs one trial under the leak checker."""

import gc
import signal
import threading

from bpfsee.analysis.leaks.options import LeaksOptions
from bpfsee.engines.choice import open_trace
from bpfsee.processes.launch import Launch
from bpfsee.processes.target import Target
from bpfsee.results.leaks import LeaksResult

# A trace changes limits of the whole process. The first compiles, and the rest reuse its code.
_turn = threading.Lock()


def check_leaks(launch: Launch, timeout: float | None) -> LeaksResult:
    """A command that outlasts the timeout is killed, and its result's `exit` is None."""
    gc.collect()  # closes the files that the last trial examined
    target = Target(launch=launch, duration=timeout)
    with _turn, open_trace("probes", LeaksOptions(), target) as session:
        try:
            return session.run()
        finally:
            if session.child and session.child.poll() is None:
                session.child.send_signal(signal.SIGKILL)
                session.child.wait()
