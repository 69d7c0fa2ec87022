"""Which processes make up each kind of target, and when a trace of it is over."""

import os
import time

from bpfsee.errors import BpfseeError
from bpfsee.targets import procfs
from bpfsee.targets.launch import Child
from bpfsee.targets.running import cgroup_folder, is_bpfsees, process_of
from bpfsee.targets.target import Target
from bpfsee.tracing.collector import Trace
from bpfsee.tracing.images import Image

# Each hit runs through every link on its instruction, whoever that is bound to.
MOST_LINKED_PROCESSES = 100
_CGROUP_POLL_SECONDS = 0.25


class Members:
    """Checks the target as it is made, before anything slow is done."""

    def __init__(self, target: Target, child: Child | None) -> None:
        self._target, self._child = target, child
        self._pids = [child.pid] if child else list(dict.fromkeys(map(process_of, target.pids)))
        self._cgroup = cgroup_folder(target.cgroup) if target.cgroup else None
        self._polled = 0.0
        self._is_enrolled = False

    def prepare(self, trace: Trace, uses_uprobes: bool) -> None:
        if not self._cgroup:
            return
        count = len(list(procfs.in_cgroup(self._cgroup)))
        if uses_uprobes and count > MOST_LINKED_PROCESSES and not self._target.allow_bystanders:
            raise BpfseeError(
                f"{self._target} has {count} processes, and over {MOST_LINKED_PROCESSES} can be"
                " traced only with probes that every process on the machine pays for.\n"
                "Choose a smaller cgroup, or accept that with --allow-bystanders."
            )
        folder = os.open(self._cgroup, os.O_RDONLY | os.O_DIRECTORY)
        try:
            trace.program["cgroup"].put(0, folder)
        finally:
            os.close(folder)

    def enrol(self, trace: Trace) -> list[Image]:
        """Takes in the members that are running now, and gives the new ones."""
        if self._target.is_open:
            present = procfs.in_cgroup(self._cgroup) if self._cgroup else procfs.processes()
            unknown = (pid for pid in present if pid and not trace.images.of_pid(pid))
            pids = [pid for pid in unknown if procfs.live_thread(pid) and not is_bpfsees(pid)]
        else:
            pids = [] if self._is_enrolled else list(self._pids)
            if self._target.children:
                pids += [pid for pid in procfs.descendants(self._pids) if not is_bpfsees(pid)]
        images = list(filter(None, (trace.images.enrol(pid, bool(self._child)) for pid in pids)))
        if self._target.pids and not self._is_enrolled:
            for pid in self._pids:
                process_of(pid)  # it may have gone while the program was compiled
            self._note_left_out(trace)
        self._is_enrolled = True
        return images

    def newcomers(self, trace: Trace) -> list[Image]:
        """Those that were moved into the cgroup, which no probe of theirs tells us."""
        if not self._cgroup or time.monotonic() < self._polled + _CGROUP_POLL_SECONDS:
            return []
        self._polled = time.monotonic()
        return self.enrol(trace)

    def are_done(self, trace: Trace) -> bool:
        if self._child:
            waits = self._target.wait_all and len(trace.images) and not self._child.interrupted
            return self._child.poll() is not None and not waits
        return not self._target.is_open and not len(trace.images)

    def note_leftovers(self, trace: Trace) -> None:
        if self._child and self._child.poll() is not None:
            for image in trace.images:
                cause = "processes outlived the command, and were traced only until it ended"
                trace.gaps.add(cause, "--wait-all waits for them.", name=str(image))

    def _note_left_out(self, trace: Trace) -> None:
        for pid in procfs.descendants(self._pids):
            if not trace.images.of_pid(pid) and procfs.live_thread(pid) and not is_bpfsees(pid):
                trace.gaps.add(
                    "children that were already running are not traced",
                    "--children takes them in.",
                    name=f"{procfs.comm(pid)} ({pid})",
                    incomplete=False,
                )
