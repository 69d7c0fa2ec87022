"""Counters that the kernel keeps for each image, summed by process or over all."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfsee.analysis.owners import Owner, Owners
from bpfsee.engines.probes.following.images import Image, Images
from bpfsee.engines.probes.kernel.maps import Map

Row = tuple[Owner, tuple[Any, ...], dict[str, int]]  # with the rest of the key, and the counters
_Table = tuple[NDArray[Any], NDArray[Any]]  # keys with an owner's number for `image`, and counters


class Tally:
    """For a map whose key is a structure that begins with `image`, and whose value is a number or
    a structure of numbers, all of 64 bits. The fields named in `maxima` are not summed."""

    def __init__(
        self, map_: Map, images: Images, owners: Owners, maxima: Sequence[str] = ()
    ) -> None:
        self._map, self._images, self._owners = map_, images, owners
        self._fields = map_.value.names or ("count",)
        self._is_maximum = [field in maxima for field in self._fields]
        self._retired: list[_Table] = []
        self._numbers: dict[Owner, int] = {}  # of the owners of retired rows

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
        fresh = self._owned(rewrite(keys[is_theirs]), values[is_theirs], self._numbers)
        self._map.delete_many(keys[is_theirs])
        self._retired.append(fresh)
        sizes = [len(keys) for keys, _ in self._retired]
        if sum(sizes) >= 2 * sizes[0]:  # so that the work of merging stays linear
            self._retired = [self._merged(self._retired)]

    def rows(self) -> Iterator[Row]:
        numbers = dict(self._numbers)
        return self._spell_out([*self._retired, self._owned(*self._map.items(), numbers)], numbers)

    def rows_of(self, keys: np.ndarray, values: np.ndarray) -> Iterator[Row]:
        """The same, for counters that haven't reached the map."""
        numbers: dict[Owner, int] = {}
        return self._spell_out([self._owned(keys, values, numbers)], numbers)

    def _spell_out(self, tables: list[_Table], numbers: dict[Owner, int]) -> Iterator[Row]:
        owners = list(numbers)
        for key, counters in zip(*self._merged(tables), strict=True):
            number, *rest = key.item()
            counted = dict(zip(self._fields, counters.tolist(), strict=True))
            yield owners[number], tuple(rest), counted

    def _owned(self, keys: np.ndarray, values: np.ndarray, numbers: dict[Owner, int]) -> _Table:
        """Keys rows by owner, and drops those of unreported images. New owners join `numbers`."""
        images = keys["image"].tolist()
        by_image = {
            image: -1 if owner is None else numbers.setdefault(owner, len(numbers))
            for image, owner in ((image, self._owner(image)) for image in set(images))
        }
        owned = np.array([by_image[image] for image in images], np.int64)
        keys, counters = keys[owned >= 0], values[owned >= 0]
        keys["image"] = owned[owned >= 0]
        return keys, counters.view(np.uint64).reshape(-1, len(self._fields))

    def _merged(self, tables: list[_Table]) -> _Table:
        keys, counters = map(np.concatenate, zip(*tables, strict=True))
        order = np.lexsort([keys[field] for field in reversed(keys.dtype.names or ())])
        keys, counters = keys[order], counters[order]
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[: len(keys)])
        sums, maxima = (ufunc.reduceat(counters, firsts) for ufunc in (np.add, np.maximum))
        return keys[firsts], np.where(self._is_maximum, maxima, sums)

    def _owner(self, number: int) -> Owner | None:
        image = self._images.get(number)
        if image is None:  # its announcement is on its way, or was lost
            return Owner()
        return self._owners.of(image) if self._images.is_reported(image) else None
