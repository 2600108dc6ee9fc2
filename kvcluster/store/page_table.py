"""A tier's committed pages: by key, and in slices in the order in which they came."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter, is_

from kvcluster.store.records import Page, Segment
from kvcluster.store.split_dict import SplitDict
from kvcluster.store.voids import Voids

SEGMENT_PAGES = 256


class PageTable:
    """A void page is never found by its key, but it is listed and counted until it is removed."""

    def __init__(self, voids: Voids) -> None:
        self._voids = voids
        self._by_key = SplitDict[Page]()
        self._newest = Segment([])
        self._segments = {self._newest: None}
        self._num_pages = 0

    def __len__(self) -> int:
        return self._num_pages

    def __iter__(self) -> Iterator[Page]:
        return chain.from_iterable(self.slices())

    def __contains__(self, key: bytes) -> bool:
        return self.get(key) is not None

    def get(self, key: bytes) -> Page | None:
        page = self._by_key.get(key)
        return None if self._voids.pending and page and self._voids.of_page(page.origin) else page

    def find(self, keys: Iterable[bytes]) -> list[Page | None]:
        found = self._by_key.find(keys)
        if self._voids.pending and (void := set(self._voids.among(filter(None, found)))):
            return [None if page in void else page for page in found]
        return found

    def has(self, keys: Iterable[bytes]) -> list[bool]:
        return list(map(bool, self.find(keys))) if self._voids.pending else self._by_key.has(keys)

    def lists(self, keys: Sequence[bytes]) -> list[bool]:
        """As `has`, but a void page counts too."""
        return self._by_key.has(keys)

    def slices(self) -> Iterator[list[Page]]:
        """Yields the pages, oldest first. The table may change between slices: a page that is
        there from the first to the last is yielded once, and one that has gone is not yielded."""
        return map(_listed, list(self._segments))

    def add(self, pages: list[Page]) -> list[Page]:
        """Returns those that it took, which are the ones whose keys it lacked."""
        listed = self._by_key.setdefault([page.key for page in pages], pages)
        if not all(map(is_, listed, pages)):
            pages = [page for page, first in zip(pages, listed, strict=True) if page is first]
        start = 0
        while start < len(pages):
            if len(self._newest.pages) >= SEGMENT_PAGES:
                self._newest = Segment([])
                self._segments[self._newest] = None
            segment = self._newest
            some = pages[start : start + SEGMENT_PAGES - len(segment.pages)]
            for page in some:
                page.segment = segment
            segment.pages += some
            start += len(some)
        self._num_pages += len(pages)
        return pages

    def remove(self, pages: Sequence[Page]) -> None:
        self._by_key.remove([page.key for page in pages])
        self._num_pages -= len(pages)
        for segment, some in groupby(pages, attrgetter("segment")):
            for page in some:
                page.segment = None
                segment.num_gone += 1
            if segment.num_gone * 4 > len(segment.pages):
                segment.pages, segment.num_gone = _listed(segment), 0
                if not segment.pages and segment is not self._newest:
                    del self._segments[segment]


def _listed(segment: Segment) -> list[Page]:
    return [page for page in segment.pages if page.segment]
