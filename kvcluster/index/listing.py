"""What the index has for one run, and which blocks of a chain that lists."""

from collections import defaultdict
from collections.abc import Container, Mapping
from functools import cached_property
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

from kvcluster.index.entries import EMPTY_SLOT, NO_SINGLES, SLOT_BYTES, WRITER_BYTES, entry_of
from kvcluster.index.interface import Entry
from kvcluster.keys.runs import RUN_BLOCKS

Holders = frozenset[Entry]
NOBODY: Holders = frozenset()


class Listing:
    def __init__(self, values: Mapping[bytes, bytes], writers: Container[bytes] | None) -> None:
        """It keeps the entries of these writers, or else of all."""
        self._groups: defaultdict[bytes, list[Entry]] = defaultdict(list)
        """By value, since the holders of a whole run all have the same."""
        for field, value in values.items():
            if writers is None or field[:WRITER_BYTES] in writers:
                self._groups[value].append(entry_of(field))
        self.everyone: Holders = NOBODY.union(*self._groups.values())

    def seems_whole(self, slots: range, last_hash: bytes) -> bool:
        """True if every holder has filled these slots, the last with that block, and has no
        singles. The others are then almost surely the blocks before it."""
        start, stop = SLOT_BYTES * slots.start, SLOT_BYTES * slots.stop
        for value in self._groups:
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
        if all(value.startswith(wanted, SLOT_BYTES * slots.start) for value in self._groups):
            return [self.everyone] * len(hashes), []
        matches = self._table[:, slots.start : slots.stop] == np.frombuffer(wanted, np.uint32)
        cuts = np.flatnonzero((matches[:, 1:] != matches[:, :-1]).any(axis=0)) + 1
        holders: list[Holders] = []
        for start, stop in pairwise((0, *cuts.tolist(), len(hashes))):
            groups = compress(self._groups.values(), matches[:, start].tolist())
            holders += [NOBODY.union(*groups)] * (stop - start)
        with_singles = matches[self._table[:, RUN_BLOCKS] != 0]
        return holders, np.flatnonzero(~with_singles.all(axis=0)).tolist()

    @cached_property
    def _table(self) -> NDArray[np.uint32]:
        return np.frombuffer(b"".join(self._groups), np.uint32).reshape(-1, RUN_BLOCKS + 1)
