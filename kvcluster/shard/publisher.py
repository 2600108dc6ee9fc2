"""Keeps the index in step with one shard, through any failure of the index."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice

from kvcluster.config.schema import Timeouts
from kvcluster.errors import UnavailableError, one_line
from kvcluster.index.interface import Batch, Index, Tier
from kvcluster.index.records import ShardRecord
from kvcluster.metrics.counters import Counters
from kvcluster.shard.contents import Contents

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
        self._tiers = (Tier.GPU if record.placement.gpu else Tier.HOST, Tier.BELOW)
        self._applied = 0
        self._backlog: deque[Batch] = deque()
        self._changed = threading.Condition()
        self._next_beat_at = 0.0
        self._asked = self._served = 0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="kvcluster-publish", daemon=True)

    def start(self) -> None:
        """Call it once the shard can serve: from now on others will find it."""
        self._thread.start()

    def sync(self, *, wait: bool, record_changed: bool = False) -> None:
        """Publishes now. With `wait`, a later lookup sees it, unless the index is down."""
        with self._changed:
            if self.failure:
                return
            if record_changed:
                self._next_beat_at = 0.0
            self._asked = asked = self._asked + 1
            self._changed.notify_all()
            if wait:
                self._changed.wait_for(lambda: self._served >= asked, self._timeouts.index_s)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        with contextlib.suppress(UnavailableError):  # then the heartbeat lapses
            self._index.withdraw(self._name, self._incarnation)

    def _run(self) -> None:
        unfinished = False
        while not self._closed:
            with self._changed:
                idle_s = 0 if unfinished else self._next_beat_at - time.monotonic()
                self._changed.wait_for(lambda: self._closed or self._asked > self._served, idle_s)
                asked, beat = self._asked, time.monotonic() >= self._next_beat_at
                if beat:
                    self._next_beat_at = time.monotonic() + self._timeouts.heartbeat_s
            try:
                unfinished = self._round(beat or bool(self.failure), sweep=beat or unfinished)
            except Exception as error:  # this thread must outlive any one failure
                unfinished = False
                self._counters.add("index_failures")
                self._set_failure(one_line(error))
            with self._changed:
                self._served = asked
                self._changed.notify_all()

    def _round(self, beat: bool, sweep: bool) -> bool:
        """True if work is left."""
        unswept = sweep and self._index.sweep()
        if beat and not self._beat():
            return unswept
        for _ in range(_BATCHES_PER_ROUND):
            if not self._backlog:
                self._enqueue(everything=False)
            if not self._backlog:
                self._set_failure(None)
                return unswept
            if not self._index.publish(self._name, self._incarnation, self._backlog[0]):
                self._next_beat_at = 0.0  # the heartbeat will tell what the index has lost
                return True
            self._applied = self._backlog.popleft().number
        return True

    def _beat(self) -> bool:
        applied = self._index.heartbeat(self._describe(), self._timeouts.lapse_s)
        if applied is None:
            self._set_failure(f"the index has a later {self._name}, or is still sweeping this one")
            return False
        # A batch that timed out may have been applied; sending it again is harmless.
        if applied != self._applied and not (self._backlog and applied == self._backlog[0].number):
            if applied:  # rolled back: it may list pages that have gone since
                self._index.withdraw(self._name, self._incarnation)
                self._next_beat_at = 0.0
                return False
            self._counters.add("index_rebuilds")
            self._applied = 0
            self._backlog.clear()
            self._enqueue(everything=True)
        return True

    def _enqueue(self, everything: bool) -> None:
        if self._contents.geometry is None:
            return
        with self._contents:
            drained = [store.drain_changes(everything) for store in self._contents.stores]
        # The host tier first, so that a demoted page is listed there before it leaves the pool.
        for tier, own in reversed(list(zip(self._tiers, drained, strict=False))):
            changes = iter(own.items())
            while some := list(islice(changes, _BATCH_KEYS)):
                added = [key for key, present in some if present]
                removed = [key for key, present in some if not present]
                number = self._applied + len(self._backlog) + 1
                self._backlog.append(Batch(number=number, tier=tier, added=added, removed=removed))

    def _set_failure(self, failure: str | None) -> None:
        if failure and not self.failure:
            logger.warning("%s cannot publish; local hits go on: %s", self._name, failure)
        self.failure = failure
