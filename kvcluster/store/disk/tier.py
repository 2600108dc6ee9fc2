"""The pages on a shard's disk, by key.

A write is `reserve`, write, `commit`, `let_go`. A record that is dropped is unreadable at once, and
`sweep` later removes its keys in slices, so that no step takes long on a large disk. A void record
is dropped by the sweeper, or by whatever comes upon it first.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Literal

from kvcluster.store.disk.key_table import ABSENT, KeyTable
from kvcluster.store.disk.records import MAX_RECORD_PAGES, DiskPage, Record, stride_of
from kvcluster.store.disk.ring import Ring
from kvcluster.store.records import DISK, Cause, Event, Origin, Removed, Stored, Tenant, TierUse
from kvcluster.store.usage import LayoutUsage, TenantUsage
from kvcluster.store.voids import Voids

_SPARSE = 0.75
"""While less of the disk is used, the hand looks for free room before it evicts."""
_MIN_RECORDS = 16


class DiskTier:
    def __init__(
        self,
        capacity_bytes: int,
        clock: Callable[[], float],
        events: list[Event],
        tenant_share: float | None,
        voids: Voids | None = None,
    ) -> None:
        self.capacity_bytes = capacity_bytes
        self.layouts = LayoutUsage(())
        self.tenants = TenantUsage(
            math.inf if tenant_share is None else tenant_share * capacity_bytes
        )
        self._clock = clock
        self._events = events
        self._voids = voids or Voids()
        self._voids.listings[DISK] = self._lists
        self._table = KeyTable()
        self._records: dict[int, Record] = {}
        """By number, until they are swept. The table has a record's number and a place in it."""
        self.next_number = 0
        self._ring: Ring | None = None
        self._unswept: dict[Record, Cause | None] = {}
        """Each with the cause to announce, unless it never was readable."""
        self._paused_until = -math.inf
        self._used_bytes = self._num_pages = self._num_evictions = 0
        self._shared: Callable[[Origin], Origin] = lru_cache(4096)(lambda origin: origin)

    @property
    def is_paused(self) -> bool:
        return self._clock() < self._paused_until

    @property
    def takes_writes(self) -> bool:
        return self._ring is not None and not self.is_paused

    @property
    def is_seeking_room(self) -> bool:
        """True if the last `reserve` only broke off its search, which the next one resumes."""
        return self._ring is not None and self._ring.is_seeking

    def pause(self, seconds: float) -> None:
        """For so long it has no page and takes none, as suits a disk that does not answer."""
        self._paused_until = max(self._paused_until, self._clock() + seconds)

    def find(self, keys: Sequence[bytes]) -> list[Record | None]:
        """Returns the record from which each page can be read."""
        if self.is_paused or not self._num_pages:
            return [None] * len(keys)
        return [each if each and each.state == "readable" else None for each in self._listing(keys)]

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return list(map(bool, self.find(keys)))

    def pages(self, keys: Sequence[bytes]) -> list[DiskPage | None]:
        if not any(records := self.find(keys)):
            return [None] * len(keys)
        pairs = zip(records, self._table.get(keys), strict=True)
        return [each.page(value % MAX_RECORD_PAGES) if each else None for each, value in pairs]

    def lacks(self, keys: Sequence[bytes]) -> list[bool]:
        """Says whether each page is neither here nor on its way."""
        return [not each or each.state == "dropped" for each in self._listing(keys)]

    def records(self) -> list[Record]:
        """Returns those in any state, in the order in which the hand will reach them."""
        return list(self._records.values() if self._ring is None else self._ring)

    def readable(self, records: Sequence[Record]) -> list[Record]:
        self.drop_void(records)
        return [each for each in records if each.state == "readable"]

    def touch(self, keys: Sequence[bytes]) -> None:
        for record in filter(None, self._listing(keys)) if self._num_pages else ():
            record.is_used = record.state == "readable"

    def hold(self, records: Iterable[Record]) -> None:
        for record in records:
            record.num_leases += 1

    def let_go(self, records: Iterable[Record]) -> None:
        """Undoes `hold` or `reserve`. A write that was not committed is aborted."""
        for record in records:
            record.num_leases -= 1
            if record.state == "writing" and self._ring:
                self._ring.take_back(record)
                self.drop([record], "evicted")
                self._sweep(record)

    def reserve(self, keys: Sequence[bytes], page_bytes: int, origin: Origin) -> Record | None:
        """Makes room for some of the first keys, which it `lacks`. The record is held."""
        stride = stride_of(page_bytes)
        if self._ring is None or stride > self.capacity_bytes:
            return None
        most = max(self.capacity_bytes // _MIN_RECORDS // stride, 1)
        count = min(len(keys), most, MAX_RECORD_PAGES)
        clear = partial(self._clear, origin.salt, count * stride)
        offset, count = self._ring.make_room(stride, count, clear)
        if not count:
            return None
        record = Record(offset, page_bytes, count, b"".join(keys[:count]), self._shared(origin))
        self._ring.place(record)
        self._add(record, keys[:count])
        self.hold([record])
        return record

    def commit(self, record: Record, checksums: bytes) -> bool:
        """Makes a written record readable. False if it was dropped meanwhile."""
        self.drop_void([record])
        if record.state == "writing":
            record.checksums = checksums
            self._make_readable(record, record.keys())
        return record.state == "readable"

    def restore(self, record: Record) -> None:
        """Adds a record that an earlier life wrote, unless it repeats a key."""
        if all(self.lacks(keys := record.keys())):
            self._add(record, keys)
            self._make_readable(record, keys)

    def end_restoring(self, hand: int) -> None:
        """From now on it takes writes, beginning at that offset."""
        self._ring = Ring(self.capacity_bytes, self._records.values(), hand)

    def drop_void(self, records: Iterable[Record]) -> bool:
        """True if it dropped any."""
        void = [r for r in records if r.state != "dropped" and self._voids.of_record(r)]
        self.drop(void, "invalidated")
        return bool(void)

    def drop(self, records: Iterable[Record], cause: Cause) -> int:
        """Returns the number of pages that were readable. A held record keeps its room."""
        before = self._num_pages
        for record in records:
            if record.state != "dropped":
                self._unswept[record] = cause if record.state == "readable" else None
                if record.state == "readable":
                    self._count(record, -1)
                    if self._voids.of_record(record):
                        self._voids.note_gone(DISK, record.origin, record.keys())
                self._used_bytes -= record.num_bytes
                self.tenants.change(record.origin.salt, -record.num_bytes)
                record.state = "dropped"
        return before - self._num_pages

    def sweep(self, num_pages: float) -> bool:
        """Announces the removal of about so many dropped pages. True if more remain."""
        while self._unswept and num_pages > 0:
            record = next(reversed(self._unswept))
            num_pages -= record.num_pages
            self._sweep(record)
        return bool(self._unswept)

    def use(self, num_leases: int) -> TierUse:
        return TierUse(
            capacity_bytes=self.capacity_bytes,
            used_bytes=self._used_bytes,
            num_pages=self._num_pages,
            num_leases=num_leases,
            num_evictions=self._num_evictions,
            bytes_by_band=self.layouts.by_sub_pool(),
            bytes_by_model=self.layouts.by_model(),
        )

    def _listing(self, keys: Sequence[bytes]) -> list[Record | None]:
        """None of these is void without being dropped."""
        records = self._look_up(keys)
        if self._voids.pending:
            self.drop_void(set(filter(None, records)))
        return records

    def _lists(self, keys: Sequence[bytes]) -> list[bool]:
        records = self._look_up(keys) if self._num_pages else [None] * len(keys)
        return [each is not None and each.state == "readable" for each in records]

    def _look_up(self, keys: Sequence[bytes]) -> list[Record | None]:
        return [self._records.get(value // MAX_RECORD_PAGES) for value in self._table.get(keys)]

    def _add(self, record: Record, keys: Sequence[bytes]) -> None:
        for earlier in set(filter(None, self._listing(keys))) if self._unswept else ():
            self._sweep(earlier)  # its removal must be announced before these pages are
        record.number, self.next_number = self.next_number, self.next_number + 1
        self._records[record.number] = record
        self._table.set(keys, itertools.count(record.number * MAX_RECORD_PAGES))
        self._used_bytes += record.num_bytes
        self.tenants.change(record.origin.salt, record.num_bytes)

    def _make_readable(self, record: Record, keys: list[bytes]) -> None:
        record.state = "readable"
        self._count(record, 1)
        self._events.append(Stored(DISK, keys))

    def _count(self, record: Record, sign: Literal[1, -1]) -> None:
        self._num_pages += sign * record.num_pages
        if profile := record.origin.profile:
            groups = record.joined_keys[:: len(record.joined_keys) // record.num_pages]
            for group, count in Counter(groups).items():
                self.layouts.change(profile, group, sign * count * record.page_bytes)

    def _sweep(self, record: Record) -> None:
        if record in self._unswept:
            keys = self._records.pop(record.number).keys()
            self._table.set(keys, itertools.repeat(ABSENT))
            if cause := self._unswept.pop(record):
                self._events.append(Removed(DISK, keys, cause))

    def _clear(self, writer: Tenant, wanted_bytes: int, record: Record, laps: int) -> bool:
        """Evicts a record in the hand's way, or spares it.

        The first lap spares records that were used, all records of a sparse disk, and those of
        tenants within their share while another is over its own. Later laps spare only the last
        kind, and only from a writer that is over its share.
        """
        if record.num_leases:
            return False
        self.drop_void([record])
        if record.state != "dropped":
            is_sparse = self._used_bytes + wanted_bytes < _SPARSE * self.capacity_bytes
            excess = self.tenants.excess({writer: wanted_bytes})
            is_within_share = bool(excess) and record.origin.salt not in excess
            if not laps and (record.is_used or is_sparse or is_within_share):
                return False
            if is_within_share and writer in excess:
                return False
            self._num_evictions += self.drop([record], "evicted")
        self._sweep(record)
        return True
