"""Finds the KV that was built on a failed load, whichever connector's load it was.

A synchronous load lands during the step that computes on it, and the scheduler hears of a failure
only in that step's output. By then it may have scheduled further steps. vLLM recomputes the
request, but can leave the bad blocks in its prefix cache, where other requests hit them.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from kvcluster.engines.vllm.tracked import Tracked

Tables = Mapping[Tracked, Sequence[int]]
"""Requests' blocks. vLLM takes reports of failed blocks only for a model with one group."""


class TaintedBlocks:
    def __init__(self, cache_manager: Any) -> None:
        self._manager = cache_manager
        self._unverified: set[int] = set()
        self._tables: list[Tables] = []
        self._tainted: dict[Tracked, int] = {}
        """Each with the position of its first bad block."""
        self._bad: set[int] = set()
        """Their blocks from there on, as of the last step."""

    @property
    def first_unverified(self) -> float:
        """The first step whose synchronous loads may yet turn out to have failed."""
        return min(self._unverified, default=math.inf)

    def note_step(self, number: int, scheduled: Iterable[Tracked], has_sync_loads: bool) -> None:
        if has_sync_loads:
            self._unverified.add(number)
        # A tainted request goes on, and vLLM caches each further block that it fills.
        self._evict(self._bad)
        self._bad = {b for each, first in self._tainted.items() for b in self._table(each)[first:]}
        if self._unverified or self._bad:
            tables = {each: self._table(each) for each in scheduled}
            if self._unverified:
                self._tables.append(tables)
            self._spread(self._bad, [tables])

    def verified(self, number: int) -> None:
        self._unverified.remove(number)
        if not self._unverified:
            self._tables.clear()

    def note_failure(self, block_ids: Collection[int]) -> list[Tracked]:
        """Returns the requests that have computed on those blocks."""
        bad = set(block_ids)
        readers = self._spread(bad, self._tables)
        self._bad |= bad
        return readers

    def forget(self, tracked: Tracked) -> None:
        """The request has ended, or has been given other blocks."""
        if self._tainted.pop(tracked, None) is not None:
            self._evict(self._bad)

    def _evict(self, block_ids: set[int]) -> None:
        if block_ids:
            self._manager.block_pool.evict_blocks(block_ids)

    def _table(self, tracked: Tracked) -> list[int]:
        return list(self._manager.get_block_ids(tracked.request.request_id)[0])

    def _spread(self, bad: set[int], steps: Iterable[Tables]) -> list[Tracked]:
        readers = {}
        for tracked, table in (item for tables in steps for item in tables.items()):
            if not bad.isdisjoint(table):
                first = next(n for n, block in enumerate(table) if block in bad)
                bad.update(table[first:])
                readers[tracked] = first
        for tracked, first in readers.items():
            tracked.may_save = False
            if not tracked.request.is_finished():
                self._tainted[tracked] = min(first, self._tainted.get(tracked, first))
        self._evict(bad)
        return list(readers)
