"""The threads that wait in bpf/hold.h: how long they may, and their release."""

import contextlib
import os
import threading
from collections.abc import Iterator

from bpfsee.engines.probes.following.images import News
from bpfsee.engines.probes.kernel.clock import kernel_ns
from bpfsee.engines.probes.kernel.features import has_multi_links
from bpfsee.engines.probes.kernel.priority import first_in_line
from bpfsee.engines.probes.kernel.program import Program
from bpfsee.errors import UsageError
from bpfsee.processes import ptrace

LIMIT_VARIABLE = "BPFSEE_HOLD_MS"

# A service must not stall; a command had better wait than be traced in part.
_SERVICE_MS, _SERVICE_EXIT_MS, _COMMAND_MS, _LONGEST_MS = 100, 1000, 30_000, 600_000
_CROWD, _CROWD_LASTS_NS = 6, 100_000_000
_PARK_AFTER_NS, _PARK_CROWD_AFTER_NS = 50_000_000, 2_000_000
_LONGEST_FORK_SECONDS = 2


class Holds:
    def __init__(self, program: Program, is_launch: bool, probes_everyone: bool) -> None:
        self._waiting, self._control = program["holds"], program["control"].share()
        limit_ms = _chosen_limit_ms() or (_COMMAND_MS if is_launch else _SERVICE_MS)
        self._control["hold_limit_ns"] = limit_ms * 10**6
        # A thread that waits in a perf event keeps every other hit on its CPU waiting, ours too.
        exit_ms = 0 if probes_everyone and not has_multi_links() else _SERVICE_EXIT_MS
        self._control["exit_hold_limit_ns"] = max(limit_ms, exit_ms) * 10**6
        self._parked: dict[int, ptrace.Parking] = {}
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._parker = threading.Thread(target=self._keep_parking, daemon=True)
        self._hurry: contextlib.ExitStack | None = None
        self._crowd_seen_ns = 0
        self._are_long = limit_ms > _SERVICE_EXIT_MS
        if not has_multi_links():
            self.park_long_holds()

    def park_long_holds(self) -> None:
        """From now on. Perf events need it, and so does a crowd: each probe waits for the memory
        lock of every process that maps its file, whose holder may wait behind spinning threads."""
        if self._are_long and not self._parker.ident:
            self._parker.start()

    def mind_crowd(self, waiting: int) -> None:
        """Many spinning threads starve bpfsee, however low its niceness, and so never get released.
        While they last it runs in real time, and so do the threads that it starts."""
        if self._are_long and waiting >= _CROWD:
            self._crowd_seen_ns = kernel_ns()
            if not self._hurry:
                self._hurry = contextlib.ExitStack()
                self._hurry.enter_context(first_in_line())
        elif self._hurry and kernel_ns() - self._crowd_seen_ns > _CROWD_LASTS_NS:
            self.calm_down()

    def calm_down(self) -> None:
        if self._hurry:
            self._hurry.close()
            self._hurry = None

    def is_waiting(self, news: News) -> bool:
        """False once its wait has run out, even if the thread has begun another."""
        with self._lock:
            return news.tid in self._parked or self._is_spinning(news.tid, news.at_ns)

    def release(self, news: News) -> None:
        with self._lock:
            if parking := self._parked.pop(news.tid, None):
                parking.close()
            elif self._is_spinning(news.tid, news.at_ns):
                self._waiting.delete(news.tid)

    @contextlib.contextmanager
    def forked_child(self, news: News) -> Iterator[int]:
        """Releases a thread at Hook.FORK, and keeps its child stopped. Gives 0 on failure."""
        with self._lock:
            if self._is_spinning(news.tid, news.at_ns):
                self._park(news.tid)
            parking = self._parked.pop(news.tid, None)
        if parking is None:  # it has a debugger
            yield 0
            return
        with contextlib.closing(parking):
            yield parking.forked_child(_LONGEST_FORK_SECONDS)

    def resume(self) -> None:
        """After a wait has run out, no thread is held until bpfsee says that it has caught up."""
        self._control["is_away"] = False

    def close(self) -> None:
        self.calm_down()
        self._is_over.set()
        if self._parker.is_alive():
            self._parker.join()
        while self._parked:
            self._parked.popitem()[1].close()

    def _is_spinning(self, tid: int, began_ns: int) -> bool:
        return bool(self._waiting.get(tid) == began_ns)

    @first_in_line()
    def _keep_parking(self) -> None:
        """While any process closes a perf event's probe, it waits for all held threads, and nobody
        can open one. So a thread that waits for such probes is moved to a ptrace stop."""
        nap_ns = _PARK_CROWD_AFTER_NS
        while not self._is_over.wait(nap_ns / 1e9):
            with self._lock:
                tids, began_ns = self._waiting.items()
                is_crowd = len(tids) + len(self._parked) > 1
                patience_ns = _PARK_CROWD_AFTER_NS if is_crowd else _PARK_AFTER_NS
                nap_ns = min(patience_ns, 2 * nap_ns)
                for tid in tids[began_ns < kernel_ns() - patience_ns].tolist():
                    self._park(tid)

    def _park(self, tid: int) -> None:
        with contextlib.suppress(ptrace.PauseError):
            parking = ptrace.Parking(tid)
            if self._waiting.delete(tid):
                self._parked[tid] = parking
            else:
                parking.close()


def _chosen_limit_ms() -> int:
    text = os.environ.get(LIMIT_VARIABLE, "")
    if text and not (text.isdecimal() and 0 < int(text) <= _LONGEST_MS):
        raise UsageError(f"{LIMIT_VARIABLE}={text} is not a number from 1 to {_LONGEST_MS}.")
    return int(text or 0)
