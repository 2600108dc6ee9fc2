"""Invalidates at once, and frees the void pages in slices."""

from collections.abc import Callable, Iterator, Sequence

from kvcluster.store.disk.tier import DiskTier
from kvcluster.store.invalidation import Selector
from kvcluster.store.leases import Leases
from kvcluster.store.records import Origin
from kvcluster.store.tier import Tier
from kvcluster.store.voids import Invalidation, Voids

SLICE_PAGES = 1024
"""About how many pages one hold of the shard's lock may free."""
LOOKS_PER_PAGE = 8
"""Looking at so many pages takes less time than freeing one."""
_RECORD_COST = 16  # in pages, for dropping a record of any length


class Sweeper:
    """A `TieredStore` has one, as its `sweeper`."""

    def __init__(self, voids: Voids, leases: Leases, tiers: Sequence[Tier], disk: DiskTier) -> None:
        self._voids = voids
        self._leases = leases
        self._tiers = tiers
        self._disk = disk
        self._steps: Iterator[float] | None = None
        """What is left of the oldest invalidation."""

    @property
    def has_work(self) -> bool:
        return bool(self._voids.pending) or self._disk.sweep(0)

    def invalidate(self, selector: Selector) -> Invalidation:
        """Voids the matching pages and the leases on any, and looks at none of them. Until `sweep`
        has finished with it, writes of matching pages are void too."""
        return self._begin(selector.matches, is_of_memory=True)

    def invalidate_on_disk(self, matches: Callable[[Origin], bool]) -> Invalidation:
        """As `invalidate`, but memory keeps its pages, and they may be written to disk again."""
        return self._begin(matches, is_of_memory=False)

    def sweep(self, num_pages: float = SLICE_PAGES) -> None:
        """Frees about so many void pages, and announces their removal."""
        pending = self._voids.pending
        while pending and num_pages > 0:
            # A generator that has raised would seem finished, so then a new one starts over.
            steps, self._steps = self._steps or self._take_steps(), None
            if (cost := next(steps, None)) is None:
                pending.pop(0).is_done = True
            else:
                self._steps, num_pages = steps, num_pages - cost
        self._disk.sweep(num_pages)

    def _begin(self, matches: Callable[[Origin], bool], is_of_memory: bool) -> Invalidation:
        self._voids.num_begun += 1
        self._voids.pending.append(Invalidation(matches, self._disk.next_number, is_of_memory))
        return self._voids.pending[-1]

    def _take_steps(self) -> Iterator[float]:
        """Yields the cost of each step, in pages freed. The store may change between steps."""
        voids, disk = self._voids, self._disk
        for lease_id in list(self._leases):
            lease = self._leases.judged(lease_id)
            yield 1 + (lease.num_held if lease else 0) / LOOKS_PER_PAGE
        for tier in self._tiers if voids.pending[0].is_of_memory else ():
            for pages in tier.pages.slices():
                tier.remove_void(void := voids.among(pages))
                yield 1 + len(void) + len(pages) / LOOKS_PER_PAGE
        for record in disk.records():
            if disk.drop_void([record]):
                disk.sweep(1)
                yield _RECORD_COST + record.num_pages
            else:
                yield 1
        while disk.sweep(1):  # those that reads came upon first
            yield SLICE_PAGES / 4
