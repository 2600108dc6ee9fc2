"""A shard's store behind its lock."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, cast

from kvcluster.errors import UnavailableError
from kvcluster.index.records import Geometry
from kvcluster.keys.ranks import group_of
from kvcluster.pool.allocator import Allocator, PageMove
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.shard.api import Chain
from kvcluster.store.invalidation import Fences, Selector
from kvcluster.store.records import LeaseId
from kvcluster.store.store import Store
from kvcluster.transfer.extents import Extent
from kvcluster.transfer.mapping import PoolMemory


class Contents:
    """`with contents as store:` holds the lock. Never do I/O inside it."""

    def __init__(self, memory: PoolMemory) -> None:
        self._memory = memory
        self.geometry: Geometry | None = None
        self._lock = threading.RLock()
        self._store: Store | None = None
        self._page_bytes: list[int] = []
        self._fences = Fences(time.monotonic)

    def adopt(self, geometry: Geometry) -> None:
        """Lays the pool out, the first time that it is called."""
        with self._lock:
            if self.geometry is None:
                pool = PoolGeometry.within(geometry.layout, self._memory.num_bytes)
                self._page_bytes = [band.page_bytes for band in pool.bands]
                self._store = Store(Allocator(pool, self._move), time.monotonic)
                self.geometry = geometry

    def reserve(
        self, lease_id: LeaseId, keys: list[bytes], chain: Chain, *, even_if_present: bool = False
    ) -> dict[int, int] | None:
        """`Store.reserve`, or None if an invalidation has voided the chain's load or save."""
        with self as store:
            if not self._fences.admit(chain.origin, chain.began_at):
                return None
            return store.reserve(lease_id, keys, chain.origin, even_if_present=even_if_present)

    def invalidate(self, selector: Selector, token: bytes, hold_s: float) -> int:
        """Drops matching pages, and takes no more for `hold_s` or until `token` comes again."""
        with self._lock:
            self._fences.set(selector, token, hold_s)
            return 0 if self._store is None else self._store.invalidate(selector)

    def extents(self, keys: Iterable[bytes], offsets: Iterable[int]) -> list[Extent]:
        sizes = self._page_bytes
        return [
            Extent(offset, sizes[group_of(key)]) for key, offset in zip(keys, offsets, strict=True)
        ]

    def _move(self, moves: Sequence[PageMove]) -> None:
        source = [Extent(move.source, move.size) for move in moves]
        destination = [Extent(move.destination, move.size) for move in moves]
        self._memory.copy_from(cast(Any, self._memory), source, destination)

    def __enter__(self) -> Store:
        if self._store is None:
            raise UnavailableError("the shard has no page geometry yet")
        self._lock.acquire()
        return self._store

    def __exit__(self, *_: object) -> None:
        self._lock.release()
