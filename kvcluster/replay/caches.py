"""The classic eviction policies that a replay is compared with, each as one cache of blocks."""

from collections import OrderedDict
from typing import Protocol

_Queue = OrderedDict[int, None]
"""Oldest first."""


class Cache(Protocol):
    def __contains__(self, block: object) -> bool: ...

    def use(self, block: int) -> None:
        """Counts a hit on the block, or else makes room and adds it."""


class Lru:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks = _Queue()

    def __contains__(self, block: object) -> bool:
        return block in self._blocks

    def use(self, block: int) -> None:
        self._blocks[block] = None
        self._blocks.move_to_end(block)
        if len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


class Arc:
    """Megiddo and Modha's adaptive replacement cache. It has an LRU list for blocks used once and
    one for the others, and a miss on a block that either has lately evicted enlarges that list."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._once, self._often = _Queue(), _Queue()
        self._once_ghosts, self._often_ghosts = _Queue(), _Queue()
        self._target = 0.0
        """For the length of `_once`."""

    def __contains__(self, block: object) -> bool:
        return block in self._once or block in self._often

    def use(self, block: int) -> None:
        once_ghosts, often_ghosts = self._once_ghosts, self._often_ghosts
        if block in self:
            del (self._once if block in self._once else self._often)[block]
        elif block in once_ghosts:
            step = max(len(often_ghosts) / len(once_ghosts), 1)
            self._target = min(self._target + step, self._capacity)
            self._evict(block)
            del once_ghosts[block]
        elif block in often_ghosts:
            self._target = max(self._target - max(len(once_ghosts) / len(often_ghosts), 1), 0)
            self._evict(block)
            del often_ghosts[block]
        else:
            self._add(block)
            return
        self._often[block] = None

    def _add(self, block: int) -> None:
        num_once = len(self._once) + len(self._once_ghosts)
        num_known = num_once + len(self._often) + len(self._often_ghosts)
        if num_once == self._capacity:
            (self._once_ghosts or self._once).popitem(last=False)
        elif num_known == 2 * self._capacity:
            self._often_ghosts.popitem(last=False)
        if len(self._once) + len(self._often) == self._capacity:
            self._evict(block)
        self._once[block] = None

    def _evict(self, wanted: int) -> None:
        excess = len(self._once) - self._target
        is_over = excess > 0 or (excess == 0 and wanted in self._often_ghosts)
        if self._once and (is_over or not self._often):
            self._once_ghosts[self._once.popitem(last=False)[0]] = None
        else:
            self._often_ghosts[self._often.popitem(last=False)[0]] = None


class S3Fifo:
    """Yang and others' three queues. A new block enters a small one, and moves to the main one if
    it is hit there, or comes again while a third still has its name."""

    _MAX_HITS = 3

    def __init__(self, capacity: int, num_ghosts: int | None = None) -> None:
        """By default it remembers as many evicted blocks as the main queue holds."""
        self._capacity = capacity
        self._small_capacity = max(capacity // 10, 1)
        self._num_ghosts = capacity - self._small_capacity if num_ghosts is None else num_ghosts
        self._small, self._main, self._ghosts = _Queue(), _Queue(), _Queue()
        self._hits: dict[int, int] = {}

    def __contains__(self, block: object) -> bool:
        return block in self._hits

    def use(self, block: int) -> None:
        if block in self._hits:
            self._hits[block] = min(self._hits[block] + 1, self._MAX_HITS)
            return
        while len(self._hits) >= self._capacity:
            if len(self._small) >= self._small_capacity or not self._main:
                self._advance_small()
            else:
                self._advance_main()
        (self._main if block in self._ghosts else self._small)[block] = None
        self._ghosts.pop(block, None)
        self._hits[block] = 0

    def _advance_small(self) -> None:
        block, _ = self._small.popitem(last=False)
        if self._hits.pop(block):
            self._main[block], self._hits[block] = None, 0
            return
        self._ghosts[block] = None
        if len(self._ghosts) > self._num_ghosts:
            self._ghosts.popitem(last=False)

    def _advance_main(self) -> None:
        block, _ = self._main.popitem(last=False)
        if hits := self._hits.pop(block):
            self._main[block], self._hits[block] = None, hits - 1
