"""Keeps the index in step with one shard, through any failure of the index."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from kvcluster.background import Loop
from kvcluster.config.schema import Timeouts
from kvcluster.errors import UnavailableError, one_line
from kvcluster.index.interface import Batch, Index, IndexFullError, TierKind
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.backlog import Backlog
from kvcluster.shard.contents import Contents
from kvcluster.shard.media import HOST
from kvcluster.store.disk.records import Record
from kvcluster.store.records import DISK, POOL, Event, Stored

logger = logging.getLogger(__name__)

_BATCH_KEYS = 1024  # a script blocks Redis while it runs
_BATCHES_PER_ROUND = 16  # so that a long republish cannot starve the heartbeat


class Publisher:
    """Batches are numbered and each heartbeat returns the index's last number. Any other
    number than ours means that Redis was flushed, restarted or rolled back."""

    def __init__(
        self,
        index: Index,
        contents: Contents,
        describe: Callable[[], ShardRecord],
        timeouts: Timeouts,
        counters: Counters,
    ) -> None:
        self.failure: str | None = "the shard has not reached the index yet"
        self._index = index
        self._contents = contents
        self._describe = describe
        self._timeouts = timeouts
        self._counters = counters
        record = describe()
        self._name, self._incarnation = record.name, record.incarnation
        pool = TierKind.GPU_POOL if record.placement.gpu else TierKind.CPU_POOL
        self._kinds = {DISK: TierKind.DISK, POOL: pool, HOST: TierKind.HOST}
        self._applied = 0
        self._unsent: dict[TierKind, Backlog] = {kind: Backlog() for kind in self._kinds.values()}
        self._batch: Batch | None = None  # sent again until the index has acknowledged it
        self._unlisted: list[Record] = []
        """After a rebuild, the disk's records that are still to be listed. Their keys would take
        more memory all at once than the disk tier does."""
        self._events: deque[Event] = deque()
        contents.listeners.append(self._events.extend)
        self._changed = threading.Condition()
        self._next_beat_at = 0.0
        self._asked = self._listed = self._served = 0
        self._is_unfinished = False
        self._loop = Loop("publish", self._publish, timeouts.heartbeat_s)

    def start(self) -> None:
        """Call it once the shard can serve: from now on others will find it."""
        self._loop.start(at_once=True)

    def sync(self, *, wait: bool, record_changed: bool = False) -> None:
        """Publishes now. With `wait`, a later lookup sees it, unless the index is down."""
        with self._changed:
            if record_changed:
                self._next_beat_at = 0.0
            if self.failure or self._loop.is_closed:
                return
            self._asked = asked = self._asked + 1
            self._loop.wake()
            if wait:
                self._changed.wait_for(lambda: self._served >= asked, self._timeouts.index_s)

    def await_additions(self) -> None:
        """As `sync` with `wait`, but it may return before the index has heard of removals."""
        with self._changed:
            self.sync(wait=False)
            asked = self._asked
            self._changed.wait_for(
                lambda: self.failure or self._loop.is_closed or self._listed >= asked,
                self._timeouts.index_s,
            )

    def close(self) -> None:
        self._loop.close()
        with contextlib.suppress(UnavailableError):  # then the heartbeat lapses
            self._index.withdraw(self._name, self._incarnation)

    def _publish(self) -> float:
        """Runs one round, and returns the seconds until the next is due."""
        with self._changed:
            asked, beat = self._asked, time.monotonic() >= self._next_beat_at
            if beat:
                self._next_beat_at = time.monotonic() + self._timeouts.heartbeat_s
        sweep, self._is_unfinished = beat or self._is_unfinished, False
        try:
            self._collect()  # also while the index is down, so that the events do not pile up
            self._is_unfinished = self._round(asked, beat or bool(self.failure), sweep)
        except Exception as error:
            self._counters.add("index_failures")
            self._set_failure(one_line(error))
        with self._changed:
            self._listed = self._served = asked
            self._changed.notify_all()
            return 0 if self._is_unfinished else max(self._next_beat_at - time.monotonic(), 0)

    def _round(self, asked: int, beat: bool, sweep: bool) -> bool:
        """True if work is left."""
        unswept = sweep and self._index.sweep()
        if beat and not self._beat():
            return unswept
        full = None
        for _ in range(_BATCHES_PER_ROUND):
            self._batch = batch = self._batch or self._next_batch(only_removals=bool(full))
            if batch is None:
                self._set_failure(full)
                return unswept
            try:
                if not self._index.publish(self._name, self._incarnation, batch):
                    self._next_beat_at = 0.0  # the heartbeat will tell what the index has lost
                    return True
            except IndexFullError as error:
                # Removals are how room comes back, so they must not wait behind additions.
                self._counters.add("index_failures")
                full, self._batch = str(error), replace(batch, added=[])
                self._unsent[batch.tier].note(batch.added, is_stored=True)
            else:
                self._applied, self._batch = batch.number, None
                self._release_writers(asked)
        return True

    def _beat(self) -> bool:
        applied = self._index.heartbeat(self._describe(), self._timeouts.lapse_s)
        if applied is None:
            self._set_failure(f"the index has a later {self._name}, or is still sweeping this one")
            return False
        # A batch that timed out may have been applied; sending it again is harmless.
        if applied != self._applied and not (self._batch and applied == self._batch.number):
            if applied:  # rolled back: it may list pages that have gone since
                self._index.withdraw(self._name, self._incarnation)
                self._next_beat_at = 0.0
                return False
            self._counters.add("index_rebuilds")
            self._applied, self._batch = 0, None
            self._collect_everything()
        return True

    def _next_batch(self, only_removals: bool) -> Batch | None:
        """Additions go first, since writers wait for them. The host tier's lead, so that an
        offloaded page is listed there before it leaves the pool. The disk's come last."""
        self._collect()
        tiers = list(reversed(self._unsent.items()))
        adding = [] if only_removals else [each for each in tiers if each[1].added]
        for kind, unsent in adding or [each for each in tiers if each[1].removed]:
            added = unsent.take_added(_BATCH_KEYS) if adding else []
            removed = unsent.take_removed(_BATCH_KEYS - len(added))
            return Batch(number=self._applied + 1, tier=kind, added=added, removed=removed)
        return None

    def _collect(self) -> None:
        on_disk = self._unsent[TierKind.DISK]
        if self._unlisted and len(on_disk.added) < _BATCH_KEYS:
            with self._contents:  # so that a record's removal cannot overtake this
                self._note_events()
                while self._unlisted and len(on_disk.added) < _BATCH_KEYS:
                    if (record := self._unlisted.pop()).state == "readable":
                        on_disk.note(record.keys(), is_stored=True)
        self._note_events()

    def _note_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            backlog = self._unsent[self._kinds[event.tier]]
            backlog.note(event.keys, is_stored=isinstance(event, Stored))

    def _release_writers(self, asked: int) -> None:
        """Lets them go before a long list of evictions, which are only stale hints until sent."""
        unsent = self._unsent.values()
        is_long = sum(len(each.removed) for each in unsent) >= _BATCH_KEYS
        if is_long and not any(each.added for each in unsent):
            with self._changed:
                self._listed = asked
                self._changed.notify_all()

    def _collect_everything(self) -> None:
        with self._contents as store:
            self._events.clear()
            stored = {tier: store.keys_in(tier) for tier in range(store.num_tiers)}
            self._unlisted = store.disk.records()
        for tier, kind in self._kinds.items():
            self._unsent[kind] = Backlog(stored.get(tier, ()))

    def _set_failure(self, failure: str | None) -> None:
        if failure and not self.failure:
            logger.warning("%s cannot publish; local hits go on: %s", self._name, failure)
        with self._changed:
            # No `sync` waits during a failure, so it lasts until a changed record is out too.
            if failure or self._next_beat_at:
                self.failure = failure
