"""Carries out a scheduler's commands."""

import itertools
import time

from kvcluster.metrics.counters import Counters
from kvcluster.protocol.commands import Answer, Command, Drain, Pin, Prefetch, Recall
from kvcluster.protocol.engine import Chain
from kvcluster.shard.contents import Contents
from kvcluster.shard.draining import Drainer
from kvcluster.shard.loader import Loader
from kvcluster.shard.pins import Pins
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.reader import Reader
from kvcluster.shard.sessions import Roster
from kvcluster.store.records import LeaseId


class Steward:
    def __init__(
        self,
        incarnation: bytes,
        contents: Contents,
        roster: Roster,
        loader: Loader,
        publisher: Publisher,
        pins: Pins,
        drainer: Drainer,
        counters: Counters,
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._roster = roster
        self._loader = loader
        self._publisher = publisher
        self._pins = pins
        self._drainer = drainer
        self._counters = counters
        self._numbers = itertools.count()

    def carry_out(self, command: Command) -> Answer:
        if isinstance(command, Pin):
            return Answer(self._incarnation, pinned=self._pins.set(command))
        if isinstance(command, Recall):
            return Answer(self._incarnation, departures=self._contents.recall(command.keys))
        if isinstance(command, Prefetch):
            self._prefetch(command)
            return Answer(self._incarnation)
        self._contents.is_draining = isinstance(command, Drain)
        self._publisher.sync(wait=True, record_changed=True)
        moved, left = self._drainer.drain(command.leaving) if isinstance(command, Drain) else (0, 0)
        self._counters.add("drained_bytes", moved)
        return Answer(self._incarnation, moved_bytes=moved, left_bytes=left)

    def _prefetch(self, command: Prefetch) -> None:
        wanted = command.worker, command.rank, command.origin.namespace
        ranks = self._roster.live_ranks()
        found = [r for r in ranks if (r.worker, r.rank, r.profile.namespace.digest()) == wanted]
        if not found or self._contents.is_draining:
            self._counters.add("dropped_prefetches")
            return
        # It keeps what it would otherwise borrow from another rank, or that would go at once.
        reader = Reader(found[0], ((0, 1),) * len(found[0].slice_tags))
        chain = Chain(command.block_hashes, command.origin, time.monotonic(), is_agreed=True)
        lease_id = LeaseId(b"prefetch", next(self._numbers))
        try:
            held = self._loader.hold(lease_id, reader, chain)
        finally:
            with self._contents as store:
                store.release(lease_id)
        self._contents.note_filled()
        self._publisher.sync(wait=True)
        self._counters.add("prefetched_bytes", sum(held.pulled_bytes.values()))
        self._counters.add("prefetches")
