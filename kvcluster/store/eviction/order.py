"""Unleased pages in the order of eviction: spare copies, then the others by when they are due."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

from kvcluster.store.records import Page, Run

_MIN_SLACK = 64
_MAX_RUN = 256


class EvictionOrder:
    """A heap of runs, so that its cost falls on chains and not on pages.

    Equals go in the order added. A removed page stays in its run's list, disowned, until it
    surfaces or such pages outnumber the rest.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Run]] = []
        self._numbers = itertools.count()
        self._num_pages = self._num_listed = 0

    def add(self, pages: list[Page]) -> None:
        """A chain's pages, last block first."""
        for due_at, equals in itertools.groupby(pages, _rank):
            while run := list(itertools.islice(equals, _MAX_RUN)):
                run.reverse()
                for page in run:
                    page.run = run
                heapq.heappush(self._heap, (due_at, next(self._numbers), run))
        self._num_pages += len(pages)
        self._num_listed += len(pages)
        if self._num_listed > self._num_pages * 5 // 4 + _MIN_SLACK:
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

    def runs(self) -> Iterator[list[Page]]:
        """Pages of equal rank, coldest first, at a cost that grows only with what is read."""
        self.victim()
        heap = self._heap
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            (_, _, run), place = heapq.heappop(frontier)
            if run:
                yield [page for page in reversed(run) if page.run is run]
            for child in range(2 * place + 1, min(2 * place + 3, len(heap))):
                heapq.heappush(frontier, (heap[child], child))

    def _sweep(self) -> None:
        for _, _, run in self._heap:
            run[:] = [page for page in run if page.run is run]
        self._heap = [entry for entry in self._heap if entry[2]]
        heapq.heapify(self._heap)
        self._num_listed = self._num_pages


def _rank(page: Page) -> float:
    return -math.inf if page.is_spare else page.due_at
