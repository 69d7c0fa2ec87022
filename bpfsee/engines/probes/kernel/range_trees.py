"""Sorted tables that bpf/stacks.h can search, stored as B-trees in one growing map."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.engines.probes.kernel.maps import Map

_CHILD_NODE = np.uint64(1 << 63)
_ABOVE_ANY_KEY = 1 << 62


class RangeTrees:
    def __init__(self, nodes: Map) -> None:
        self._nodes = nodes
        self._width: int = nodes.value["values"].shape[0]

    def store(self, root: int, starts: NDArray[Any], values: NDArray[Any]) -> int:
        """Each value holds from its start up to the next, and 0 holds before the first.

        The tree takes the numbers from `root` on; the count is returned. Raises OSError if the
        map is full.
        """
        starts = np.concatenate([np.zeros(1, np.uint64), starts.astype(np.uint64)])
        values = np.concatenate([np.zeros(1, np.uint64), values.astype(np.uint64)])
        used = 1
        while len(starts) > self._width:
            numbers = self._store_level(root + used, starts, values)
            used += len(numbers)
            starts, values = starts[:: self._width], numbers.astype(np.uint64) | _CHILD_NODE
        self._store_level(root, starts, values)
        return used

    def remove(self, root: int, count: int) -> None:
        self._nodes.delete_many(np.arange(root, root + count))

    def _store_level(self, first: int, starts: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
        count = -(-len(starts) // self._width)
        nodes = np.zeros(count, self._nodes.value)
        nodes["starts"] = _ABOVE_ANY_KEY
        rows, columns = np.divmod(np.arange(len(starts)), self._width)
        nodes["starts"][rows, columns] = starts
        nodes["values"][rows, columns] = values
        numbers = np.arange(first, first + count)
        self._nodes.put_many(numbers, nodes)
        return numbers
