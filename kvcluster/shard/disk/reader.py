"""Reads ranges from disk into a stage, and checks them there.

A stage is shared host memory, so every transport serves a staged range as it would a host tier's.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from itertools import compress
from typing import NamedTuple

from kvcluster.disk.format import page_checksum
from kvcluster.disk.slab import Slab
from kvcluster.errors import DiskError, TransferError, one_line
from kvcluster.memory.extents import Extent, joined
from kvcluster.shard.contents import Contents
from kvcluster.shard.disk.health import Health
from kvcluster.shard.disk.keeper import DiskKeeper
from kvcluster.shard.window import Window
from kvcluster.store.disk.records import DiskPage, stride_of
from kvcluster.store.records import Location

_SLOT_WAIT_S = 0.1  # a peer's call holds one of the actor's threads meanwhile
_PAUSE_S = 5.0


class Staged(NamedTuple):
    locations: list[Location]
    page_bytes: int
    release: Callable[[], None]


class DiskReader:
    def __init__(
        self, contents: Contents, keeper: DiskKeeper, health: Health, timeout_s: float
    ) -> None:
        """`timeout_s` is the most that one range may take."""
        self._contents = contents
        self._keeper = keeper
        self._health = health
        self._timeout_s = timeout_s

    def stage(self, keys: list[bytes]) -> Staged | None:
        """Returns None if the stage is full for now. Raises `TransferError` unless the pages are
        one range, and all are on disk and right."""
        with self._contents as store:
            pages = list(filter(None, store.disk.pages(keys)))
        volume, sizes = self._keeper.volume, {page.size for page in pages}
        if volume is None or len(pages) < len(keys) or len(sizes) != 1:
            raise TransferError("the disk no longer serves these pages", "disk")
        stride = stride_of(size := sizes.pop())
        stage = self._contents.media.stage_for(stride)
        if len(pages) * stride > stage.slot_bytes:
            raise TransferError("the range is too large for the stage", "ticket")
        if (slot := stage.try_acquire(_SLOT_WAIT_S)) is None:
            return None
        reading = _begin(partial(self._read, volume.slab, keys, pages, stage, slot))
        if wait([reading], self._timeout_s).not_done or reading.exception():
            # The slot is free only once the kernel has stopped writing to it.
            reading.add_done_callback(lambda _: stage.release([slot]))
            error = reading.exception() if reading.done() else None
            raise self._failure(error)
        self._health.counters.add("disk_read_bytes", len(pages) * size)
        locations = [Location(stage.number, slot + at * stride) for at in range(len(pages))]
        return Staged(locations, size, lambda: stage.release([slot]))

    def _read(
        self, slab: Slab, keys: list[bytes], pages: list[DiskPage], stage: Window, slot: int
    ) -> None:
        size = pages[0].size
        stride, start = stride_of(size), 0
        with stage.medium.writable([Extent(slot, len(pages) * stride)]) as (view,):
            try:
                for offset, num_bytes in joined([page.offset for page in pages], stride):
                    slab.read(offset, view[start : start + num_bytes])
                    start += num_bytes
            except OSError:
                self._drop(keys)
                raise
            is_wrong = [
                page_checksum(key, view[at * stride :][:size]) != page.checksum
                for at, (key, page) in enumerate(zip(keys, pages, strict=True))
            ]
        if any(is_wrong):
            self._drop(list(compress(keys, is_wrong)))
            raise DiskError("a page failed its checksum")

    def _drop(self, keys: list[bytes]) -> None:
        with self._contents as store:
            num_pages = store.disk.drop(set(filter(None, store.disk.find(keys))), "damaged")
            store.disk.sweep(num_pages)
        self._health.counters.add("damaged_disk_pages", num_pages)

    def _failure(self, error: BaseException | None) -> TransferError:
        """After an error or a silence, loads pass the disk over for a while."""
        if not isinstance(error, DiskError):
            with self._contents as store:
                store.disk.pause(_PAUSE_S)
        text = one_line(error) if error else f"a read took over {self._timeout_s:g} s"
        self._health.fail("failed_disk_reads", failure := TransferError(text, "disk"))
        return failure


def _begin(read: Callable[[], None]) -> Future[None]:
    """Not in a thread pool, since Python would wait at exit for a read that hangs there."""
    reading = Future[None]()

    def run() -> None:
        try:
            read()
        except Exception as error:
            reading.set_exception(error)
        else:
            reading.set_result(None)

    threading.Thread(target=run, name="kvcluster-disk-read", daemon=True).start()
    return reading
