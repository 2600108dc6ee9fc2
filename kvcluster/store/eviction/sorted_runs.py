"""Runs of pages in order, kept in short lists so that no change has to move them all."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

from kvcluster.store.records import Run

_MAX_CHUNK = 512
_place = attrgetter("place")


class SortedRuns:
    """It must not change while it is being iterated."""

    def __init__(self) -> None:
        self._chunks: list[list[Run]] = []
        """None is empty."""

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def __iter__(self) -> Iterator[Run]:
        return chain.from_iterable(self._chunks)

    def add(self, run: Run) -> None:
        if not self._chunks:
            self._chunks.append([run])
            return
        at = min(self._chunk_of(run), len(self._chunks) - 1)
        insort(chunk := self._chunks[at], run, key=_place)
        if len(chunk) > _MAX_CHUNK:
            self._chunks[at : at + 1] = chunk[: _MAX_CHUNK // 2], chunk[_MAX_CHUNK // 2 :]

    def remove(self, run: Run) -> None:
        chunk = self._chunks[at := self._chunk_of(run)]
        del chunk[bisect_left(chunk, run.place, key=_place)]
        if not chunk:
            del self._chunks[at]

    def _chunk_of(self, run: Run) -> int:
        return bisect_left(self._chunks, run.place, key=lambda chunk: chunk[-1].place)
