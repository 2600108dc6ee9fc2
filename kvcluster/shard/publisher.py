"""Keeps the index in step with one shard, through any failure of the index."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from kvcluster.background import Loop
from kvcluster.config.schema import Timeouts
from kvcluster.errors import UnavailableError, one_line
from kvcluster.index.entries import KEEP_S, writer_of
from kvcluster.index.interface import IndexFullError, TierKind
from kvcluster.index.opening import Index
from kvcluster.index.run_table import RunTable
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.media import HOST
from kvcluster.store.records import DISK, POOL, Event, Stored

logger = logging.getLogger(__name__)

_BATCH_ENTRIES = 256  # lookups wait in Redis behind a batch
_BATCHES_PER_ROUND = 16  # so that a long republish cannot starve the heartbeat
_REPEAT_S = KEEP_S / 3


class Publisher:
    """If the index has lost any of its writes, or has taken it for dead, it joins again in a new
    term and lists everything again. It also repeats everything well before that would expire."""

    def __init__(
        self,
        index: Index,
        describe: Callable[[], ShardRecord],
        timeouts: Timeouts,
        counters: Counters,
    ) -> None:
        self.failure: str | None = "the shard has not reached the index yet"
        self.is_behind = False
        """It has more to send than one round takes."""
        self._index = index
        self._describe = describe
        self._timeouts = timeouts
        self._counters = counters
        record = describe()
        self._name, self._incarnation = record.name, record.incarnation
        pool = TierKind.GPU_POOL if record.placement.gpu else TierKind.CPU_POOL
        self._kinds = {DISK: TierKind.DISK, POOL: pool, HOST: TierKind.HOST}
        self._table = RunTable()
        self._news: deque[Callable[[], None]] = deque()
        """Changes to the table, which only the publishing thread makes."""
        self._term = 0
        self._writer: bytes | None = None
        """None while it has yet to join."""
        self._changed = threading.Condition()
        self._next_beat_at = self._repeat_at = 0.0
        self._asked = self._listed = self._served = 0
        self._loop = Loop("publish", self._publish, timeouts.heartbeat_s)

    def start(self) -> None:
        """Call it once the shard can serve: from now on others will find it."""
        self._loop.start(at_once=True)

    def hear(self, events: Iterable[Event]) -> None:
        """Takes the store's events. Like `note` and `forget`, it never blocks."""
        for event in events:
            self.note(self._kinds[event.tier], event.keys, is_stored=isinstance(event, Stored))

    def note(self, tier: TierKind, keys: Sequence[bytes], *, is_stored: bool) -> None:
        self._news.append(partial(self._table.note, tier, keys, is_stored=is_stored))

    def forget(self, tier: TierKind, tag: bytes) -> None:
        """Unlists all keys that begin with the tag."""
        self._news.append(partial(self._table.forget, tier, tag))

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
            self._index.membership.withdraw(self._name, self._incarnation)

    def _publish(self) -> float:
        """Runs one round, and returns the seconds until the next is due."""
        with self._changed:
            asked, beat = self._asked, time.monotonic() >= self._next_beat_at
            if beat:
                self._next_beat_at = time.monotonic() + self._timeouts.heartbeat_s
        try:
            for _ in range(len(self._news)):  # also while the index is down, or they would pile up
                self._news.popleft()()
            if beat or self.failure or not self._writer:
                self._beat()
            self.is_behind = self._send(self._writer, asked) if self._writer else False
        except Exception as error:
            self.is_behind = False
            self._counters.add("index_failures")
            self._set_failure(one_line(error))
        with self._changed:
            self._listed = self._served = asked
            self._changed.notify_all()
            return 0 if self.is_behind else max(self._next_beat_at - time.monotonic(), 0)

    def _beat(self) -> None:
        index, lapse_s, now = self._index, self._timeouts.lapse_s, time.monotonic()
        record = replace(self._describe(), term=self._term)
        if self._writer and not (
            index.membership.heartbeat(record, lapse_s) and index.blocks.is_intact(self._writer)
        ):
            self._end_term()
        if not self._writer:
            self._term += 1
            if not index.membership.join(record := replace(record, term=self._term), lapse_s):
                self._set_failure(f"the index has a later {self._name}")
                return
            self._writer, self._repeat_at = writer_of(record), now
        if now >= self._repeat_at:
            self._table.repeat_all()
            self._repeat_at = now + _REPEAT_S

    def _send(self, writer: bytes, asked: int) -> bool:
        """True if work is left."""
        full = None
        for _ in range(_BATCHES_PER_ROUND):
            if not (writes := self._table.take(writer, _BATCH_ENTRIES, only_removals=bool(full))):
                self._set_failure(full)
                return False
            try:
                if not self._index.blocks.write(writer, writes):
                    self._end_term()
                    return True
            except IndexFullError as error:
                # Removals are how room comes back, so they must not wait behind additions.
                self._table.put_back(writes)
                self._counters.add("index_failures")
                full = str(error)
            except BaseException:
                self._table.put_back(writes)
                raise
            if len(writes) == _BATCH_ENTRIES and not self._table.has_additions:
                with self._changed:  # saves need not wait for a long list of evictions
                    self._listed = asked
                    self._changed.notify_all()
        return True

    def _end_term(self) -> None:
        self._writer, self.is_behind = None, True
        self._counters.add("index_rebuilds")

    def _set_failure(self, failure: str | None) -> None:
        if failure and not self.failure:
            logger.warning("%s cannot publish; local hits go on: %s", self._name, failure)
        with self._changed:
            # No `sync` waits during a failure, so it lasts until a changed record is out too.
            if failure or self._next_beat_at:
                self.failure = failure
