"""Unleased pages in the order of eviction: spare copies, then the others by when they are due.

What a tenant keeps beyond its share goes between the two.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from kvcluster.store.records import Page, Run, Tenant

_MIN_SLACK = 64
_MAX_RUN = 256

_Heap = list[tuple[float, int, Run]]


class EvictionOrder:
    """A heap of runs, so that its cost falls on chains and not on pages.

    Equals go in the order added. A removed page stays in its run's list, disowned, until it
    surfaces or such pages outnumber the rest.
    """

    def __init__(self, *, by_tenant: bool = False) -> None:
        self._heap: _Heap = []
        self._by_tenant = by_tenant
        self._tenants: dict[Tenant, _Heap] = {}
        """Each has the main heap's entries for that tenant's runs."""
        self._num_tenant_entries = 0
        self._numbers = itertools.count()
        self._num_pages = self._num_listed = 0

    def add(self, pages: list[Page]) -> None:
        """A chain's pages, last block first."""
        for _, equals in itertools.groupby(pages, _rank_and_tenant if self._by_tenant else _rank):
            while run := list(itertools.islice(equals, _MAX_RUN)):
                run.reverse()
                for page in run:
                    page.run = run
                heapq.heappush(self._heap, entry := (_rank(run[0]), next(self._numbers), run))
                if self._by_tenant:
                    heapq.heappush(self._tenants.setdefault(run[0].origin.salt, []), entry)
                    self._num_tenant_entries += 1
        self._num_pages += len(pages)
        self._num_listed += len(pages)
        if (
            self._num_listed > self._num_pages * 5 // 4 + _MIN_SLACK
            or self._num_tenant_entries > 2 * len(self._heap) + _MIN_SLACK
        ):
            self._sweep()

    def remove(self, pages: Sequence[Page]) -> None:
        runs: list[Run | None] = [None]
        for page in pages:
            if page.run is not runs[-1]:
                runs.append(page.run)
            page.run = None
        self._num_pages -= len(pages)
        for run in runs:
            if run:
                self._num_listed -= len(run)
                while run and run[-1].run is not run:
                    run.pop()
                self._num_listed += len(run) or 1  # for the heap's entry

    def victim(self) -> Page | None:
        """It stays until removed."""
        while self._heap:
            if run := self._heap[0][2]:
                return run[-1]
            heapq.heappop(self._heap)
            self._num_listed -= 1
        return None

    def __iter__(self) -> Iterator[Page]:
        return itertools.chain.from_iterable(self.runs())

    def runs(self, excess: Mapping[Tenant, float] | None = None) -> Iterator[list[Page]]:
        """Pages of equal rank, coldest first, at a cost that grows only with what is read.

        `excess` has the bytes by which tenants are over their share.
        """
        self.victim()
        return self._excess_first(dict(excess)) if excess else _walk(self._heap)

    def _excess_first(self, excess: dict[Tenant, float]) -> Iterator[list[Page]]:
        taken: set[Page] = set()
        for run in itertools.takewhile(lambda run: run[0].is_spare, _walk(self._heap)):
            if (tenant := run[0].origin.salt) in excess:
                excess[tenant] -= sum(page.size for page in run)
            taken.update(run)
            yield run
        for tenant, left in sorted(excess.items(), key=lambda item: -item[1]):
            heap = self._tenants.get(tenant, [])
            while heap and not heap[0][2]:
                heapq.heappop(heap)
            for run in _walk(heap):
                if left <= 0:
                    break
                some = []
                for page in run:
                    if left > 0 and page not in taken:
                        some.append(page)
                        left -= page.size
                taken.update(some)
                yield from filter(None, [some])
        yield from filter(None, ([p for p in run if p not in taken] for run in _walk(self._heap)))

    def _sweep(self) -> None:
        for _, _, run in self._heap:
            run[:] = [page for page in run if page.run is run]
        self._heap = [entry for entry in self._heap if entry[2]]
        heapq.heapify(self._heap)
        self._num_listed = self._num_pages
        if self._by_tenant:
            self._tenants, self._num_tenant_entries = {}, len(self._heap)
            for entry in self._heap:
                heapq.heappush(self._tenants.setdefault(entry[2][0].origin.salt, []), entry)


def _walk(heap: _Heap) -> Iterator[list[Page]]:
    frontier = [(heap[0], 0)] if heap else []
    while frontier:
        (_, _, run), place = heapq.heappop(frontier)
        if run:
            yield [page for page in reversed(run) if page.run is run]
        for child in range(2 * place + 1, min(2 * place + 3, len(heap))):
            heapq.heappush(frontier, (heap[child], child))


def _rank_and_tenant(page: Page) -> tuple[float, Tenant]:
    return _rank(page), page.origin.salt


def _rank(page: Page) -> float:
    return -math.inf if page.is_spare else page.due_at
