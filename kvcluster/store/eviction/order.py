"""Unleased pages in the order of eviction: spare copies, then the others by when they are due.

What a tenant keeps beyond its share goes between the two.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kvcluster.store.eviction.sorted_runs import SortedRuns
from kvcluster.store.records import Page, Run, Tenant

_MAX_RUN = 256


class EvictionOrder:
    """It orders runs, so that its cost falls on chains and not on pages. Equals go in the order
    added. No call works on more than the runs that it changes or returns."""

    def __init__(self, *, by_tenant: bool = False) -> None:
        self._runs = SortedRuns()
        self._by_tenant = by_tenant
        self._tenants: dict[Tenant, SortedRuns] = {}
        self._numbers = itertools.count()

    def add(self, pages: list[Page]) -> None:
        """A chain's pages, last block first."""
        for _, equals in itertools.groupby(pages, _rank_and_tenant if self._by_tenant else _rank):
            while run := Run(itertools.islice(equals, _MAX_RUN)):
                run.reverse()
                for page in run:
                    page.run = run
                run.place = _rank(run[0]), next(self._numbers)
                self._runs.add(run)
                if self._by_tenant:
                    self._tenants.setdefault(run[0].origin.salt, SortedRuns()).add(run)

    def remove(self, pages: Sequence[Page]) -> None:
        runs: dict[int, Run] = {}
        last = None
        for page in pages:
            if page.run is not last and page.run is not None:
                last = runs[id(page.run)] = page.run
            page.run = None
        for run in runs.values():
            tenant = run[0].origin.salt
            run[:] = [page for page in run if page.run is run]
            if not run:
                self._runs.remove(run)
                if self._by_tenant:
                    self._tenants[tenant].remove(run)
                    if not self._tenants[tenant]:
                        del self._tenants[tenant]

    def victim(self) -> Page | None:
        """It stays until removed."""
        return next((run[-1] for run in self._runs), None)

    def __iter__(self) -> Iterator[Page]:
        return itertools.chain.from_iterable(self.runs())

    def runs(self, excess: Mapping[Tenant, float] | None = None) -> Iterator[list[Page]]:
        """Pages of equal rank, coldest first, at a cost that grows only with what is read.

        `excess` has the bytes by which tenants are over their share.
        """
        return self._excess_first(dict(excess)) if excess else _walk(self._runs)

    def _excess_first(self, excess: dict[Tenant, float]) -> Iterator[list[Page]]:
        taken: set[Page] = set()
        for run in itertools.takewhile(lambda run: run[0].is_spare, _walk(self._runs)):
            if (tenant := run[0].origin.salt) in excess:
                excess[tenant] -= sum(page.size for page in run)
            taken.update(run)
            yield run
        for tenant, left in sorted(excess.items(), key=lambda item: -item[1]):
            for run in _walk(self._tenants.get(tenant, ())):
                if left <= 0:
                    break
                some = []
                for page in run:
                    if left > 0 and page not in taken:
                        some.append(page)
                        left -= page.size
                taken.update(some)
                yield from filter(None, [some])
        yield from filter(None, ([p for p in run if p not in taken] for run in _walk(self._runs)))


def _walk(runs: Iterable[Run]) -> Iterator[list[Page]]:
    return (run[::-1] for run in runs)


def _rank_and_tenant(page: Page) -> tuple[float, Tenant]:
    return _rank(page), page.origin.salt


def _rank(page: Page) -> float:
    return -math.inf if page.is_spare else page.due_at
