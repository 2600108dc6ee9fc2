"""What the index has for one run, and which blocks of a chain that lists."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

from kvcluster.index.entries import EMPTY_SLOT, NO_SINGLES, SLOT_BYTES, WRITER_BYTES, entry_of
from kvcluster.index.interface import Entry
from kvcluster.keys.runs import RUN_BLOCKS

Holders = frozenset[Entry]
NOBODY: Holders = frozenset()
Writers = frozenset[bytes] | None
"""Those whose entries count, or None for all."""


class Listing:
    def __init__(self, values: Mapping[bytes, bytes], writers: Writers) -> None:
        self._values = values
        self._writers = writers
        self._distinct = set(values.values())
        self.everyone = _holders(tuple(values), writers)

    def seems_whole(self, slots: range, last_hash: bytes) -> bool:
        """True if every holder has filled these slots, the last with that block, and has no
        singles. The others are then almost surely the blocks before it."""
        start, stop = SLOT_BYTES * slots.start, SLOT_BYTES * slots.stop
        for value in self._distinct:
            if not (
                value.endswith(last_hash[:SLOT_BYTES], start, stop)
                and value.endswith(NO_SINGLES)
                and value.find(EMPTY_SLOT, start, stop) < 0
            ):
                return False
        return True

    def compare(self, slots: range, hashes: list[bytes]) -> tuple[list[Holders], list[int]]:
        """Returns who has each block in its slot, and the positions of those that some holder may
        have listed singly."""
        wanted = b"".join([each[:SLOT_BYTES] for each in hashes])
        if all(value.startswith(wanted, SLOT_BYTES * slots.start) for value in self._distinct):
            return [self.everyone] * len(hashes), []
        if len(self._distinct) == 1 and (value := next(iter(self._distinct))).endswith(NO_SINGLES):
            # The usual end of a hit, for which numpy's calls would take most of the time.
            pairs = zip(array("I", value)[slots.start :], array("I", wanted), strict=False)
            return [self.everyone if listed == ours else NOBODY for listed, ours in pairs], []
        matches = self._table[:, slots.start : slots.stop] == np.frombuffer(wanted, np.uint32)
        cuts = np.flatnonzero((matches[:, 1:] != matches[:, :-1]).any(axis=0)) + 1
        holders: list[Holders] = []
        for start, stop in pairwise((0, *cuts.tolist(), len(hashes))):
            have = matches[:, start].tolist()
            groups = compress(self._groups.values(), have)
            holders += [self.everyone if all(have) else NOBODY.union(*groups)] * (stop - start)
        with_singles = matches[self._table[:, RUN_BLOCKS] != 0]
        return holders, np.flatnonzero(~with_singles.all(axis=0)).tolist()

    @cached_property
    def _groups(self) -> dict[bytes, list[Entry]]:
        """By value, since the holders of a whole run all have the same."""
        groups = defaultdict[bytes, list[Entry]](list)
        for field, value in self._values.items():
            if entry := _entry_if_live(field, self._writers):
                groups[value].append(entry)
        return groups

    @cached_property
    def _table(self) -> NDArray[np.uint32]:
        return np.frombuffer(b"".join(self._groups), np.uint32).reshape(-1, RUN_BLOCKS + 1)


@lru_cache(maxsize=16)  # neighbouring runs mostly have the same holders
def _holders(fields: tuple[bytes, ...], writers: Writers) -> Holders:
    return frozenset(filter(None, (_entry_if_live(field, writers) for field in fields)))


def _entry_if_live(field: bytes, writers: Writers) -> Entry | None:
    return entry_of(field) if writers is None or field[:WRITER_BYTES] in writers else None
