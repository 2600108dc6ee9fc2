"""Maps keys to numbers in 16 bytes each, where a dict would take up to 230."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

ABSENT = -1
_MAX_RECENT = 1 << 14


class KeyTable:
    """Two sorted arrays, and a small dict of the changes since they were last sorted.

    It keeps 64-bit hashes of the keys. If two were equal, one page would read as a miss, since a
    page's checksum covers its whole key.
    """

    def __init__(self) -> None:
        self._hashes: NDArray[np.int64] = np.zeros(0, np.int64)
        self._values: NDArray[np.int64] = np.zeros(0, np.int64)
        self._recent: dict[int, int] = {}

    def get(self, keys: Sequence[bytes]) -> list[int]:
        hashes = list(map(hash, keys))
        places, is_there = self._search(np.array(hashes, np.int64))
        values = np.full(len(keys), ABSENT)
        values[is_there] = self._values[places[is_there]]
        return list(map(self._recent.get, hashes, values.tolist()))

    def set(self, keys: Iterable[bytes], values: Iterable[int]) -> None:
        """The value `ABSENT` removes its key."""
        self._recent.update(zip(map(hash, keys), values, strict=False))
        if len(self._recent) >= _MAX_RECENT:
            self._sort_in()

    def _search(self, hashes: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        places = np.searchsorted(self._hashes, hashes)
        is_there = places < len(self._hashes)
        is_there[is_there] = self._hashes[places[is_there]] == hashes[is_there]
        return places, is_there

    def _sort_in(self) -> None:
        recent, self._recent = self._recent, {}
        hashes, values = np.fromiter(recent, np.int64), np.fromiter(recent.values(), np.int64)
        order = np.argsort(hashes)
        hashes, values = hashes[order], values[order]
        places, is_there = self._search(hashes)
        self._values[places[is_there]] = values[is_there]
        values = np.insert(self._values, places[~is_there], values[~is_there])
        hashes = np.insert(self._hashes, places[~is_there], hashes[~is_there])
        is_kept = values != ABSENT
        self._hashes, self._values = hashes[is_kept], values[is_kept]
