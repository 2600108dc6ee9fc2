"""Maps keys to numbers in 16 bytes each, where a dict would take up to 230."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

ABSENT = -1
_MAX_RECENT = 1 << 14
_MERGE_STEP = 1 << 16
"""The entries that one step of a merge copies."""
_KEYS_PER_STEP = 512

_Numbers = NDArray[np.int64]


class KeyTable:
    """Two sorted arrays, and small dicts of the changes since they were last sorted.

    Changes are merged into new arrays in steps, one for every few keys that are set, and the old
    arrays serve until then. It keeps 64-bit hashes of the keys. If two were equal, one page would
    read as a miss, since a page's checksum covers its whole key.
    """

    def __init__(self) -> None:
        self._hashes: _Numbers = np.zeros(0, np.int64)
        self._values: _Numbers = np.zeros(0, np.int64)
        self._merging: dict[int, int] = {}
        self._recent: dict[int, int] = {}
        self._steps: Iterator[None] = iter(())
        self._keys_to_next_step = 0

    def get(self, keys: Sequence[bytes]) -> list[int]:
        hashes = list(map(hash, keys))
        places, is_there = _search(self._hashes, np.array(hashes, np.int64))
        values = np.full(len(keys), ABSENT)
        values[is_there] = self._values[places[is_there]]
        older: Iterable[int] = values.tolist()
        if self._merging:
            older = map(self._merging.get, hashes, older)
        return list(map(self._recent.get, hashes, older))

    def set(self, keys: Sequence[bytes], values: Iterable[int]) -> None:
        """The value `ABSENT` removes its key."""
        self._recent.update(zip(map(hash, keys), values, strict=False))
        if self._merging:
            self._keys_to_next_step -= len(keys)
        elif len(self._recent) >= _MAX_RECENT:
            self._merging, self._recent = self._recent, {}
            self._steps, self._keys_to_next_step = self._merge(), 0
        while self._merging and self._keys_to_next_step <= 0:
            self._keys_to_next_step += _KEYS_PER_STEP
            next(self._steps, None)

    def _merge(self) -> Iterator[None]:
        changes = self._merging
        hashes, values = np.fromiter(changes, np.int64), np.fromiter(changes.values(), np.int64)
        order = np.argsort(hashes)
        hashes, values = hashes[order], values[order]
        # Memory is taken only as it is written.
        most = len(self._hashes) + len(hashes)
        new_hashes, new_values = np.empty(most, np.int64), np.empty(most, np.int64)
        num_merged = size = 0
        for start in range(0, len(self._hashes) or 1, _MERGE_STEP):
            if start:
                yield
            old, stop = slice(start, start + _MERGE_STEP), len(hashes)
            if old.stop < len(self._hashes):
                stop = int(np.searchsorted(hashes, self._hashes[old.stop]))
            some, num_merged = slice(num_merged, stop), stop
            part = _merged(self._hashes[old], self._values[old], hashes[some], values[some])
            new = slice(size, size := size + len(part[0]))
            new_hashes[new], new_values[new] = part
        self._hashes, self._values, self._merging = new_hashes[:size], new_values[:size], {}


def _search(table: _Numbers, hashes: _Numbers) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    places = np.searchsorted(table, hashes)
    is_there = places < len(table)
    is_there[is_there] = table[places[is_there]] == hashes[is_there]
    return places, is_there


def _merged(
    old_hashes: _Numbers, old_values: _Numbers, hashes: _Numbers, values: _Numbers
) -> tuple[_Numbers, _Numbers]:
    places, is_there = _search(old_hashes, hashes)
    old_values[places[is_there]] = values[is_there]  # no reader looks past these changes
    values = np.insert(old_values, places[~is_there], values[~is_there])
    hashes = np.insert(old_hashes, places[~is_there], hashes[~is_there])
    is_kept = values != ABSENT
    return hashes[is_kept], values[is_kept]
