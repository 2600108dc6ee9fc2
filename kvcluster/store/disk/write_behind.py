"""The pages that wait to be written to disk.

A page is queued when it is saved, so that it survives a crash soon after, and a burst has all of
memory for slack. It is never held for the disk's sake. The writer copies it as it lies, and then
asks whether it stayed in place:

    begin ──► copy out of memory ──► is_intact ──► write ──► commit ──► end
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

from kvcluster.store.disk.records import MAX_RECORD_PAGES, Record, stride_of
from kvcluster.store.disk.tier import DiskTier
from kvcluster.store.records import Location, Page
from kvcluster.store.tier import Tier

MAX_QUEUED_PAGES = 1 << 18
_LOOK_AHEAD = 4 * MAX_RECORD_PAGES


@dataclass(frozen=True)
class DiskWrite:
    record: Record
    keys: list[bytes]
    locations: list[Location]
    """Where its pages are in memory."""
    pages: list[Page]
    moved_bytes: int


class WriteBehind:
    """A `TieredStore` with a disk has one, as its `write_behind`."""

    def __init__(self, tiers: Sequence[Tier], disk: DiskTier) -> None:
        self.num_unwritten = 0
        """Pages that left memory before their turn, or found the queue or the disk full."""
        self._tiers = tiers
        self._disk = disk
        self._queue: OrderedDict[bytes, None] = OrderedDict()
        self._num_writing = 0

    @property
    def num_pages(self) -> int:
        """Those queued or being written."""
        return len(self._queue) + self._num_writing

    @property
    def has_work(self) -> bool:
        return bool(self._queue) and self._disk.takes_writes

    def add(self, keys: Sequence[bytes]) -> None:
        """Queues those that the disk lacks, as far as the queue has room."""
        new = [key for key in compress(keys, self._disk.lacks(keys)) if key not in self._queue]
        room = max(MAX_QUEUED_PAGES - len(self._queue), 0)
        self._queue.update(dict.fromkeys(new[:room]))
        self.num_unwritten += len(new[room:])

    def begin(self, max_bytes: int) -> DiskWrite | None:
        """Reserves a record for the oldest queued page, and for those like it that follow. It may
        only get nearer to that, so call it for as long as it `has_work`."""
        if not (self.has_work and (batch := self._next_batch(max_bytes))):
            return None
        keys, first = [page.key for _, page in batch], batch[0][1]
        record = self._disk.reserve(keys, first.size, first.origin)
        if record is None and self._disk.is_seeking_room:
            return None
        for key in keys[: record.num_pages] if record else keys:
            del self._queue[key]
        if record is None:
            self.num_unwritten += len(keys)
            return None
        del keys[record.num_pages :], batch[record.num_pages :]
        self._num_writing += record.num_pages
        locations = [next(tier.locations([page])) for tier, page in batch]
        return DiskWrite(record, keys, locations, [page for _, page in batch], self._moved_bytes())

    def is_intact(self, write: DiskWrite) -> bool:
        """True if what was copied since `begin` is right: no page has left or been moved."""
        return write.moved_bytes == self._moved_bytes() and all(
            self._tiers[at.tier].pages.get(page.key) is page
            for at, page in zip(write.locations, write.pages, strict=True)
        )

    def end(self, write: DiskWrite) -> None:
        """The pages of a write that was not committed go back to the head of the queue."""
        is_aborted = write.record.state == "writing"
        self._disk.let_go([write.record])
        self._num_writing -= write.record.num_pages
        for key in reversed(write.keys) if is_aborted else ():
            self._queue[key] = None
            self._queue.move_to_end(key, last=False)

    def _next_batch(self, max_bytes: int) -> list[tuple[Tier, Page]]:
        batch: list[tuple[Tier, Page]] = []
        for tier, page in self._writable(list(islice(self._queue, _LOOK_AHEAD))):
            first = batch[0][1] if batch else page
            if page.size == first.size and (
                page.origin is first.origin or page.origin == first.origin
            ):
                batch.append((tier, page))
                if len(batch) >= min(max_bytes // stride_of(page.size), MAX_RECORD_PAGES):
                    break
        return batch

    def _writable(self, keys: list[bytes]) -> Iterator[tuple[Tier, Page]]:
        """Yields each page's lowest copy, which stays longest. It unqueues the pages with none, and
        those that the scan of the disk has found since they were queued."""
        for key, is_lacking in zip(keys, self._disk.lacks(keys), strict=True):
            for tier in reversed(self._tiers) if is_lacking else ():
                if page := tier.pages.get(key):
                    yield tier, page
                    break
            else:
                del self._queue[key]
                self.num_unwritten += is_lacking

    def _moved_bytes(self) -> int:
        return sum(tier.allocator.moved_bytes for tier in self._tiers)
