"""A shard's store behind its lock."""

import threading
import time
from collections.abc import Iterable

from kvcluster.errors import UnavailableError
from kvcluster.index.records import Geometry
from kvcluster.keys.ranks import group_of
from kvcluster.pool.allocator import Allocator
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.store.store import Store
from kvcluster.transfer.extents import Extent


class Contents:
    """`with contents as store:` holds the lock. Never do I/O inside it."""

    def __init__(self, pool_bytes: int) -> None:
        self.pool_bytes = pool_bytes
        self.geometry: Geometry | None = None
        self._lock = threading.Lock()
        self._store: Store | None = None
        self._page_bytes: list[int] = []

    def adopt(self, geometry: Geometry) -> None:
        """Lays the pool out, the first time that it is called."""
        with self._lock:
            if self.geometry is None:
                pool = PoolGeometry.within(geometry.layout, self.pool_bytes)
                self._page_bytes = [band.page_bytes for band in pool.bands]
                self._store = Store(Allocator(pool), time.monotonic)
                self.geometry = geometry

    def extents(self, keys: Iterable[bytes], offsets: Iterable[int]) -> list[Extent]:
        sizes = self._page_bytes
        return [
            Extent(offset, sizes[group_of(key)]) for key, offset in zip(keys, offsets, strict=True)
        ]

    def __enter__(self) -> Store:
        if self._store is None:
            raise UnavailableError("the shard has no page geometry yet")
        self._lock.acquire()
        return self._store

    def __exit__(self, *_: object) -> None:
        self._lock.release()
