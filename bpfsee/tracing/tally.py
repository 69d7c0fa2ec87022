"""Counters that the kernel keeps for each image, summed by process or over all."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bpfsee.kernel.maps import Map
from bpfsee.tracing.images import Image, Images

_MOST_PAST_PROCESSES = 2000


class Owner(NamedTuple):
    """Whom a row belongs to. Both fields are None in a total over all processes."""

    pid: int | None = None
    comm: str | None = None


class Owners:
    """Past a limit, processes that have gone share a row for each name, so rows can't pile up."""

    def __init__(self, by_process: bool, is_open_ended: bool) -> None:
        self._by_process, self._is_open_ended = by_process, is_open_ended
        self._past: set[Owner] = set()

    def of(self, image: Image) -> Owner:
        if not self._by_process:
            return Owner()
        owner = Owner(image.pid, image.comm)
        if self._is_open_ended and not image.is_alive and owner not in self._past:
            if len(self._past) >= _MOST_PAST_PROCESSES:
                return Owner(None, image.comm)
            self._past.add(owner)
        return owner


Rows = dict[tuple[Any, ...], list[int]]
Row = tuple[Owner, tuple[Any, ...], dict[str, int]]  # with the rest of the key, and the counters


class Tally:
    """For a map whose key is a structure that begins with `image`, and whose value is a number or
    a structure of numbers. The fields named in `maxima` are not summed."""

    def __init__(
        self, map_: Map, images: Images, owners: Owners, maxima: Sequence[str] = ()
    ) -> None:
        self._map, self._images, self._owners = map_, images, owners
        self._fields = map_.value.names or ("count",)
        self._is_maximum = [field in maxima for field in self._fields]
        self._retired: Rows = {}

    def retire(self, images: list[Image]) -> None:
        self.take_out("image", [image.number for image in images])

    def take_out(
        self,
        field: str,
        numbers: Sequence[int],
        rewrite: Callable[[np.ndarray], np.ndarray] = lambda keys: keys,
    ) -> None:
        """Moves rows that can't grow any more out of the kernel, under rewritten keys."""
        keys, values = self._map.items()
        is_theirs = np.isin(keys[field], numbers)
        self._add(self._retired, rewrite(keys[is_theirs]), values[is_theirs])
        self._map.delete_many(keys[is_theirs])

    def rows(self) -> Iterator[Row]:
        rows = dict(self._retired)
        self._add(rows, *self._map.items())
        return self._spell_out(rows)

    def rows_of(self, keys: np.ndarray, values: np.ndarray) -> Iterator[Row]:
        """The same, for counters that haven't reached the map."""
        rows: Rows = {}
        self._add(rows, keys, values)
        return self._spell_out(rows)

    def _spell_out(self, rows: Rows) -> Iterator[Row]:
        for (owner, *key), counters in rows.items():
            yield owner, tuple(key), dict(zip(self._fields, counters, strict=True))

    def _add(self, rows: Rows, keys: np.ndarray, values: np.ndarray) -> None:
        owners = {number: self._owner(number) for number in np.unique(keys["image"]).tolist()}
        counters = values.tolist() if self._map.value.names else values.reshape(-1, 1).tolist()
        for (number, *rest), new in zip(keys.tolist(), counters, strict=True):
            if (owner := owners[number]) is not None:
                old = rows.get((owner, *rest))
                rows[(owner, *rest)] = list(new) if old is None else self._combine(old, new)

    def _combine(self, old: list[int], new: Sequence[int]) -> list[int]:
        pairs = zip(old, new, self._is_maximum, strict=True)
        return [max(a, b) if is_maximum else a + b for a, b, is_maximum in pairs]

    def _owner(self, number: int) -> Owner | None:
        image = self._images.get(number)
        if image is None:  # its announcement is on its way, or was lost
            return Owner()
        return self._owners.of(image) if self._images.is_reported(image) else None
