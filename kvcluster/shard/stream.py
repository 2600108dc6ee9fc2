"""Streams a hit's pages from other shards and from disks through the window, range by range.

    owner ══► slot 0 ──► engine          The shard fills slots on a few threads while the engine
    owner ══► slot 1                     copies out of those that are full.

A stream takes slots only once its engine reads, so a hit that is merely held keeps no other load
waiting. The owners hold the pages' leases until then.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvcluster.errors import DeviceStuckError, TransferError
from kvcluster.memory.medium import Slots
from kvcluster.protocol.engine import Delivery
from kvcluster.shard.mover import grouped
from kvcluster.shard.remote_read import RemoteRead
from kvcluster.shard.window import Window
from kvcluster.store.load_plan import PageNumbers
from kvcluster.store.records import Range


@dataclass(frozen=True)
class RemotePages:
    """Some of the pages of one read."""

    read: RemoteRead
    positions: PageNumbers
    """Among the read's keys."""
    pages: PageNumbers
    """Their numbers in the load's plan."""

    def part(self, chosen: PageNumbers | list[int]) -> "RemotePages":
        return RemotePages(self.read, self.positions[chosen], self.pages[chosen])


Refetch = Callable[[RemoteRead, PageNumbers, str], list[RemotePages]]
"""Finds these pages elsewhere after a read has failed for that reason, or raises."""


class Stream:
    def __init__(
        self,
        window: Window,
        remote: list[RemotePages],
        page_bytes: Sequence[int],
        refetch: Refetch,
        concurrency: int,
        pull_s: float,
    ) -> None:
        """`page_bytes` has each slice's."""
        self._window = window
        self._page_bytes = page_bytes
        self._unstarted: list[RemotePages] | None = remote
        self._reads = [each.read for each in remote]
        self._num_slices = len(page_bytes)
        self._refetch = refetch
        self._concurrency = concurrency
        self._pull_s = pull_s
        self._refetching = threading.Lock()
        self._changed = threading.Condition()
        self._queued: deque[RemotePages] = deque()
        self._num_in_flight = 0
        self._ready: list[tuple[int, Range, str, int]] = []
        """Each full slot with its range, its transport and its bytes."""
        self._delivered: list[int] = []
        """The slots from which the engine is copying."""
        self._failure: str | None = None
        self._delivered_at = time.monotonic()

    @property
    def idle_s(self) -> float:
        """How long the engine has kept slots without asking for more."""
        return time.monotonic() - self._delivered_at if self._delivered or self._ready else 0.0

    def keeps_others_waiting(self) -> bool:
        return self._window.has_waiters_besides(self)

    def deliver(self, blocks: range) -> Delivery:
        """Frees the last delivery's slots, and waits at most `pull_s` for the next ranges."""
        with self._changed:
            self._window.release(self._delivered)
            self._delivered, self._delivered_at = [], time.monotonic()
            if self._unstarted is not None and not self._failure:
                self._start(self._unstarted, blocks)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._ready or self._failure or self._is_done(), self._pull_s
            )
            if self._failure:
                return Delivery(failure=self._failure)
            ready, self._ready, pulled = self._ready, [], Counter[str]()
            self._delivered, self._delivered_at = [each[0] for each in ready], time.monotonic()
            for _, _, transport, num_bytes in ready:
                pulled[transport] += num_bytes
            ranges = [each[1] for each in ready]
            return Delivery(ranges=ranges, pulled_bytes=dict(pulled), is_last=self._is_done())

    def close(self) -> None:
        """Frees its slots, so the engine must have finished with them or have lost its lease."""
        with self._changed:
            self._failure = self._failure or "lease"
            self._window.release([*self._delivered, *(each[0] for each in self._ready)])
            self._delivered, self._ready, reads, self._reads = [], [], self._reads, []
            self._changed.notify_all()
        for read in reads:
            read.close()

    def _is_done(self) -> bool:
        return not (self._queued or self._num_in_flight)

    def _start(self, remote: list[RemotePages], blocks: range) -> None:
        self._unstarted = None
        for each in remote:
            block = each.pages // self._num_slices
            wanted = np.flatnonzero((block >= blocks.start) & (block < blocks.stop))
            self._queued += self._ranges_of(each.part(wanted))
        for _ in range(min(self._concurrency, len(self._queued))):
            threading.Thread(target=self._work, name="kvcluster-stream", daemon=True).start()

    def _ranges_of(self, remote: RemotePages) -> Iterator[RemotePages]:
        """Cuts the pages into ranges of one tier and one slice, each of which fits a slot."""
        tiers = map(remote.read.tier_of, remote.positions.tolist())
        kinds = zip(tiers, (remote.pages % self._num_slices).tolist(), strict=True)
        for (tier, number), some in grouped(range(len(remote.pages)), kinds).items():
            path, size = remote.read.path(tier or 0, self._window.medium), self._page_bytes[number]
            yield from map(remote.part, path.cut(some, size, self._window.slot_bytes))

    def _work(self) -> None:
        while job := self._take_job():
            try:
                self._fill_a_slot(job)
            except Exception as error:
                self._recover(job, error.reason if isinstance(error, TransferError) else "broken")
            with self._changed:
                self._num_in_flight -= 1
                self._changed.notify_all()

    def _take_job(self) -> RemotePages | None:
        def has_room() -> bool:
            in_use = self._num_in_flight + len(self._ready) + len(self._delivered)
            return in_use <= self._concurrency + 1

        with self._changed:
            self._changed.wait_for(
                lambda: self._failure or self._is_done() or (self._queued and has_room())
            )
            if self._failure or not self._queued:
                return None
            self._num_in_flight += 1
            return self._queued.popleft()

    def _fill_a_slot(self, job: RemotePages) -> None:
        slot = self._window.acquire(self, lambda: self._failure is not None)
        positions, is_kept = job.positions.tolist(), False
        size = self._page_bytes[job.pages[0] % self._num_slices]
        slots = Slots.packed(self._window.medium, slot, len(positions), size)
        try:
            transport = job.read.read(positions, slots, time.monotonic() + self._pull_s)
            blocks, slices = np.divmod(job.pages, self._num_slices)
            filled = Range(
                self._window.number, int(slices[0]), blocks.tolist(), list(slots.offsets)
            )
            with self._changed:
                if is_kept := not self._failure:
                    self._ready.append((slot, filled, transport, slots.num_bytes))
        except DeviceStuckError:
            is_kept = True
            self._window.retire()
            raise
        finally:
            if not is_kept:
                self._window.release([slot])

    def _recover(self, job: RemotePages, reason: str) -> None:
        """Asks other holders for all that the failed read had still to send."""
        with self._changed:
            lost = [job, *(each for each in self._queued if each.read is job.read)]
            self._queued = deque(each for each in self._queued if each.read is not job.read)
        replacements: list[RemotePages] = []
        try:
            with self._refetching:
                if not self._failure:
                    pages = np.concatenate([each.pages for each in lost])
                    replacements = self._refetch(job.read, pages, reason)
        except Exception:
            with self._changed:
                self._failure = self._failure or reason
        with self._changed:
            for each in replacements:
                if self._failure:
                    each.read.close()
                else:
                    self._reads.append(each.read)
                    # They go first, or their new lease could expire while they wait.
                    self._queued = deque([*self._ranges_of(each), *self._queued])
