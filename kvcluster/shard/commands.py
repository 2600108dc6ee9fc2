"""Carries out a scheduler's commands."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kvcluster.metrics.counters import Counters
from kvcluster.protocol.commands import Answer, Command, Drain, Pin, Prefetch, Recall
from kvcluster.protocol.engine import Chain
from kvcluster.shard.contents import Contents
from kvcluster.shard.departures import Departures
from kvcluster.shard.draining import Drainer
from kvcluster.shard.loader import Loader
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.reader import Reader
from kvcluster.shard.roster import Roster


@dataclass(frozen=True)
class CommandService:
    incarnation: bytes
    contents: Contents
    roster: Roster
    loader: Loader
    publisher: Publisher
    drainer: Drainer
    departures: Departures
    counters: Counters
    flush: Callable[[], None]
    """Writes to disk what is only in memory."""

    def carry_out(self, command: Command) -> Answer:
        contents = self.contents
        if isinstance(command, Pin):
            with contents:
                pinned = contents.pins.set(command.name, command.keys, command.ttl_s)
            return Answer(self.incarnation, pinned=pinned)
        if isinstance(command, Recall):
            with contents:
                return Answer(self.incarnation, departures=self.departures.recall(command.keys))
        if isinstance(command, Prefetch):
            self._prefetch(command)
            return Answer(self.incarnation)
        contents.is_draining = isinstance(command, Drain)
        self.publisher.sync(wait=True, record_changed=True)
        if not isinstance(command, Drain):
            return Answer(self.incarnation)
        moved, left = self.drainer.drain(command.leaving)
        self.flush()
        self.counters.add("drained_bytes", moved)
        return Answer(self.incarnation, moved_bytes=moved, left_bytes=left)

    def _prefetch(self, command: Prefetch) -> None:
        wanted = command.worker, command.rank, command.origin.namespace
        ranks = self.roster.live_ranks()
        found = [r for r in ranks if (r.worker, r.rank, r.profile.namespace.digest()) == wanted]
        if not found or self.contents.is_draining:
            self.counters.add("dropped_prefetches")
            return
        # It also keeps the pages that a load would leave to another rank with the same bytes.
        reader = Reader(found[0], None)
        chain = Chain(command.block_hashes, command.origin, time.monotonic(), is_agreed=True)
        num_bytes = self.loader.prefetch(reader, chain)
        self.contents.note_filled()
        self.publisher.sync(wait=True)
        self.counters.add("prefetched_bytes", num_bytes)
        self.counters.add("prefetches")
