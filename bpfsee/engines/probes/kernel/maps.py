"""BPF maps as numpy arrays, laid out as the C source declares them."""

import ctypes
import errno
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.engines.probes.kernel.syscall import Command, attributes, bpf

_MODES = ANY, ONLY_NEW, ONLY_EXISTING = 0, 1, 2
_ONE = "I4xQQQ"  # map, key, value, mode
_BATCH = "QQQQIIQQ"  # position in, position out, keys, values, count, map, two sets of flags
_COUNT_OFFSET = 32
_BATCH_BYTES = 4 << 20
_LONGEST_BUCKET = 256  # one that doesn't fit in a batch is an error


class Map:
    """Keys and values are numbers or, for structures, tuples or numpy records.

    Only one thread may use it. Not for reading a per-CPU map, of which the kernel would write a
    value for each CPU.
    """

    def __init__(self, fd: int, key: Any, value: Any, capacity: int) -> None:
        self.fd = fd
        self.key = np.dtype(key)
        self.value = np.dtype(value)
        self.capacity = capacity
        self._shared: NDArray[Any] | None = None
        # Each new process takes a dozen single requests, so their arguments are made only once.
        self._key, self._value = np.zeros((), self.key), np.zeros((), self.value)
        self._with_value = [attributes(_ONE, fd, self._key, self._value, mode) for mode in _MODES]
        self._with_key = attributes(_ONE, fd, self._key, 0, 0)

    def get(self, key: Any) -> Any:
        """The value, or None."""
        self._key[()] = key
        is_found = _attempt(Command.MAP_LOOKUP_ELEM, self._with_value[ANY])
        return self._value.copy()[()] if is_found else None

    def put(self, key: Any, value: Any, mode: int = ANY) -> bool:
        """False if the mode forbade it."""
        self._key[()], self._value[()] = key, value
        return _attempt(Command.MAP_UPDATE_ELEM, self._with_value[mode])

    def delete(self, key: Any) -> bool:
        self._key[()] = key
        return _attempt(Command.MAP_DELETE_ELEM, self._with_key)

    def items(self, remove: bool = False) -> tuple[NDArray[Any], NDArray[Any]]:
        """All keys, and their values. A hash is read whole buckets at a time."""
        position = ctypes.create_string_buffer(max(self.key.itemsize, 8))
        entry_bytes = self.key.itemsize + self.value.itemsize
        size = max(min(self.capacity + 1, _BATCH_BYTES // entry_bytes), _LONGEST_BUCKET)
        parts: list[tuple[NDArray[Any], NDArray[Any]]] = []
        command = Command.MAP_LOOKUP_AND_DELETE_BATCH if remove else Command.MAP_LOOKUP_BATCH
        is_last = False
        while not is_last:
            keys, values = np.empty(size, self.key), np.empty(size, self.value)
            resume = position if parts else 0
            attr = attributes(_BATCH, resume, position, keys, values, size, self.fd, 0, 0)
            is_last = not _attempt(command, attr)
            count = _count(attr)
            parts.append((keys[:count], values[:count]))
        return np.concatenate([k for k, _ in parts]), np.concatenate([v for _, v in parts])

    def put_many(self, keys: NDArray[Any], values: NDArray[Any]) -> None:
        keys, values = (
            np.ascontiguousarray(keys, self.key),
            np.ascontiguousarray(values, self.value),
        )
        if len(keys):
            attr = attributes(_BATCH, 0, 0, keys, values, len(keys), self.fd, 0, 0)
            bpf(Command.MAP_UPDATE_BATCH, attr)

    def delete_many(self, keys: NDArray[Any]) -> None:
        keys = np.ascontiguousarray(keys, self.key)
        while len(keys):
            attr = attributes(_BATCH, 0, 0, keys, 0, len(keys), self.fd, 0, 0)
            if _attempt(Command.MAP_DELETE_BATCH, attr):
                return
            keys = keys[_count(attr) + 1 :]  # it stopped at one that is gone already

    def share(self) -> NDArray[Any]:
        """The live values of a BPF_F_MMAPABLE array."""
        if self._shared is None:
            memory = mmap.mmap(self.fd, self.capacity * self.value.itemsize)
            self._shared = np.frombuffer(memory, self.value)
        return self._shared


def _attempt(command: Command, attr: "ctypes.Array[ctypes.c_char]") -> bool:
    """Returns False if the key was missing, or was there although it had to be new."""
    try:
        bpf(command, attr)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EEXIST):
            raise
        return False
    return True


def _count(attr: "ctypes.Array[ctypes.c_char]") -> int:
    return ctypes.c_uint32.from_buffer(attr, _COUNT_OFFSET).value
