"""The bytes of a shard's pool and of the host tier under it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby

from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import Extent
from kvcluster.memory.host import HostBuffer
from kvcluster.memory.mapping import PoolMemory


class TierMemory:
    """Offers number both tiers as one range: the pool's bytes, then the host tier's."""

    def __init__(self, pool: PoolMemory, host_bytes: int) -> None:
        """Allocates the host tier. Raises `PoolError` if it does not fit."""
        self.pool = pool
        self.batch_bytes = pool.batch_bytes
        self.host = HostBuffer.private(host_bytes)
        if isinstance(pool, DeviceMemory):
            pool.pin(self.host)

    def demote(self, source: Sequence[Extent], destination: Sequence[Extent]) -> None:
        if isinstance(self.pool, DeviceMemory):
            self.pool.copy_to(self.host, source, destination)
        else:
            self.host.copy_from(self.pool, source, destination)

    def promote(self, source: Sequence[Extent], destination: Sequence[Extent]) -> None:
        self.pool.copy_from(self.host, source, destination)

    @contextmanager
    def readable(self, pages: Sequence[Extent]) -> Iterator[list[memoryview]]:
        base = self.pool.num_bytes
        views: list[memoryview] = []
        with ExitStack() as stack:
            for is_below, group in groupby(pages, lambda page: page.offset >= base):
                run = list(group)
                views += stack.enter_context(
                    self.host.readable([Extent(offset - base, size) for offset, size in run])
                    if is_below
                    else self.pool.readable(run)
                )
            yield views
