"""An open slab with its journal and its ledger, kept in step with the shard's store."""

import os
import threading
import time
from collections.abc import Callable

from kvcluster.disk.folder import Folder
from kvcluster.disk.format import Header
from kvcluster.disk.journal import Journal
from kvcluster.disk.slab import Slab
from kvcluster.shard.contents import REST_S, Contents
from kvcluster.store.disk.ledger import MAX_ENTRIES, Ledger
from kvcluster.store.disk.records import Record
from kvcluster.store.disk.roll_call import ID_BYTES, Roll

_RESTORE_PAGES = _LISTED_RECORDS = 4096  # under the shard's lock at a time


class Volume:
    """`ledger` and `roll` change only under the shard's lock."""

    def __init__(self, contents: Contents, folder: Folder, disk_size: int) -> None:
        """Raises `DiskError` or `OSError`. The store gets none of its pages before `restore`."""
        self._contents = contents
        self._folder = folder
        self.slab = Slab(folder, disk_size)
        self._durable = self.slab.found or Header(os.urandom(ID_BYTES), 0, Roll(), Ledger())
        self.id, self.roll = self._durable.slab, self._durable.roll
        self.ledger = self._durable.ledger.copy()
        self.opening = os.urandom(ID_BYTES)
        self._journal = Journal(folder, self.id)
        self._journalling = threading.Lock()
        self._is_closed = False
        self._opened_at = self._rewritten_at = self.ledger.position
        self._write_header(self._next_header())

    @property
    def durable_position(self) -> int:
        return self._durable.ledger.position

    @property
    def is_on_a_roll(self) -> bool:
        """Until then it must take no page, or after a restart it would wait for no other slab."""
        durable = self._durable
        return durable.slab == self.id and bool(durable.roll.history)

    def learn(self, news: Ledger) -> int:
        """Voids the records that the news matches, and returns the ledger's position."""
        with self._contents as store:
            before = self.ledger.position
            self.ledger.merge(news)
            if self.ledger.position != before:
                is_void = self.ledger.voider()
                store.sweeper.invalidate_on_disk(lambda origin: is_void(origin, before))
                store.sweeper.sweep()
            return self.ledger.position

    def start_over(self) -> None:
        """Becomes a new slab, which disowns the journal. Call it before `restore`."""
        with self._contents:
            self.id, self.opening, self.roll = os.urandom(ID_BYTES), os.urandom(ID_BYTES), Roll()
            self._journal = Journal(self._folder, self.id)

    def save_header(self) -> None:
        """Makes the ledger and the roll durable, if they have changed. One thread calls it."""
        durable = self._durable
        with self._contents:
            ours = self.id, self.roll, self.ledger.position
            if ours == (durable.slab, durable.roll, durable.ledger.position):
                return
            header = self._next_header()
        self._write_header(header)

    def restore(self, after_slice: Callable[[], bool]) -> None:
        """Gives the store the journal's records, newest first, for as long as `after_slice` returns
        True. The store takes writes afterwards, even if this raises."""
        hand = 0
        try:
            found = self._journal.read(self.slab.found_bytes)[::-1]
            hand = found[-1][0].end if found else 0
            while found:
                self._restore_some(found)
                if not after_slice():
                    return
        finally:
            with self._contents as store:
                store.disk.end_restoring(hand)

    def commit(self, record: Record, checksums: bytes) -> None:
        """Makes a written record readable, and lists it in the journal."""
        with self._contents as store:
            position, is_kept = self.durable_position, store.disk.commit(record, checksums)
        with self._journalling:
            if is_kept and not self._is_closed:
                self._journal.append(record, position)

    def tidy_journal(self, *, always: bool = False) -> None:
        """Rewrites it when it has doubled, and before the ledger forgets its positions."""
        is_old = self.durable_position - self._rewritten_at > MAX_ENTRIES // 4
        if always or is_old or self._journal.is_bloated:
            with self._journalling:
                with self._contents as store:
                    records, position = store.disk.records(), self.durable_position
                self._rewritten_at = position
                self._journal.rewrite(self._readable(records), position)

    def close(self) -> None:
        """Unlocks the folder. Call it on the thread that restores and tidies."""
        with self._journalling:
            self._is_closed = True
            self._folder.close()

    def _readable(self, records: list[Record]) -> list[Record]:
        readable = []
        for start in range(0, len(records), _LISTED_RECORDS):
            time.sleep(REST_S if start else 0)
            with self._contents as store:
                readable += store.disk.readable(records[start : start + _LISTED_RECORDS])
        return readable

    def _restore_some(self, found: list[tuple[Record, int]]) -> None:
        with self._contents as store:
            is_void, num_pages = self.ledger.voider(), 0
            while found and num_pages < _RESTORE_PAGES:
                record, position = found.pop()
                num_pages += record.num_pages
                # A later position is from a header that has since been replaced by an older one.
                if position <= self._opened_at and not is_void(record.origin, position):
                    store.disk.restore(record)

    def _next_header(self) -> Header:
        return Header(self.id, self._durable.generation + 1, self.roll, self.ledger.copy())

    def _write_header(self, header: Header) -> None:
        self.slab.write_header(header)
        self._durable = header
