"""Where glibc's record of a thread is. It lies at the top of the thread's stack.

It is on one side of the thread pointer, and the thread's own variables are on the other.
A `tcb` is a thread pointer.
"""

import numpy as np

from bpfsee.analysis.heap.memory import Memory, Numbers, Range
from bpfsee.arch import machine

_RECORD_BYTES = 2304  # at most


class _RecordAbove:
    """The record begins with the thread pointer itself."""

    dtv = 8  # where the table of thread-local storage is noted
    notes_stack_within = (0, _RECORD_BYTES)
    most_bytes_above = 16 << 10
    own_storage = (-32 << 10, 4 << 10)  # where the record and most variables are

    _ALIGNMENT, _SELF, _LINK = 64, 16, 704

    def find(self, memory: Memory, first: int, words: Numbers) -> list[int]:
        step = self._ALIGNMENT // 8
        heads, selves = words[::step], words[self._SELF // 8 :: step]
        indexes = np.flatnonzero((heads == selves) & (heads > 0)) * step
        found = words[indexes]
        found = found[found == memory.address_of(first + indexes)]
        return list(found[_are_listed(memory, found + self._LINK)].tolist()) if len(found) else []

    def link_of(self, memory: Memory, tcb: int) -> int | None:
        """The record's place in its list of stacks."""
        return tcb + self._LINK

    def parts(self, tcb: int, link: int, block: Range) -> list[Range]:
        """What of the record can hold the program's pointers, and then the stack and variables."""
        return [(tcb + self.dtv + 8, tcb + _RECORD_BYTES), (block[0], tcb)]


class _RecordBelow:
    """The record's size differs between versions. It is known by a constant for robust mutexes."""

    dtv = 0
    notes_stack_within = (-1024, 0)
    most_bytes_above = 1 << 20
    own_storage = (-4 << 10, 32 << 10)

    _LINK, _MARK_AFTER_LINK, _MARK, _LEAST_BYTES = 192, 40, -32, 1536

    def find(self, memory: Memory, first: int, words: Numbers) -> list[int]:
        links = self._links(memory, memory.address_of(first + np.flatnonzero(words == self._MARK)))
        return [tcb for link in links for tcb in self._tcbs_after(memory, link - self._LINK)[:1]]

    def link_of(self, memory: Memory, tcb: int) -> int | None:
        start = tcb - _RECORD_BYTES
        marks = np.flatnonzero(memory.words(start, _RECORD_BYTES // 8) == self._MARK)
        return max(self._links(memory, start + 8 * marks), default=None)

    def parts(self, tcb: int, link: int, block: Range) -> list[Range]:
        start = link - self._LINK
        return [(start, tcb), (block[0], start), (tcb + 16, block[1])]

    def _links(self, memory: Memory, marks: Numbers) -> list[int]:
        links = marks - self._MARK_AFTER_LINK
        return list(links[_are_listed(memory, links)].tolist()) if len(links) else []

    def _tcbs_after(self, memory: Memory, start: int) -> list[int]:
        """A tcb points to a table whose first entry points back, to the variables just above."""
        tcbs = np.arange(start + self._LEAST_BYTES, start + _RECORD_BYTES, 16)
        distances = memory.gather(memory.gather(tcbs) + 16) - tcbs
        return list(tcbs[(distances > 0) & (distances < self.most_bytes_above)].tolist())


def _are_listed(memory: Memory, links: Numbers) -> Numbers:
    """Whether the next entry of each one's list points back to it."""
    return np.asarray(memory.gather(memory.gather(links) + 8) == links)


LAYOUT = _RecordBelow() if machine.THREAD_RECORD_IS_BELOW else _RecordAbove()
