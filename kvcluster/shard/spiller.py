"""Sends this shard's spills to its peers, and accepts theirs.

A spill is a pull that the owner asks for. The receiver fetches what it has room for, under the
same leases and invalidation fences as a load.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Container
from dataclasses import replace
from functools import cache, partial
from itertools import compress, takewhile

from kvcluster.background import Loop
from kvcluster.config.schema import Config
from kvcluster.errors import KVClusterError, TransferError, UnavailableError, one_line
from kvcluster.protocol.commands import Pin
from kvcluster.protocol.peer import SpillAnswer
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.gossip import Gossiper
from kvcluster.shard.mover import Mover
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.remote_read import Remotes
from kvcluster.store.leases import LeaseId
from kvcluster.store.records import Reservation
from kvcluster.store.spilling import Spill
from kvcluster.store.tiered_store import TieredStore

logger = logging.getLogger(__name__)

_MAX_ACCEPTING = 8  # each holds one of the actor's threads, which invalidations need too


class Spiller:
    def __init__(
        self,
        incarnation: bytes,
        config: Config,
        contents: Contents,
        remotes: Remotes,
        mover: Mover,
        gossiper: Gossiper,
        publisher: Publisher,
    ) -> None:
        self._incarnation = incarnation
        self._timeouts = config.timeouts
        self._contents = contents
        self._remotes = remotes
        self._counters = remotes.counters
        self._mover = mover
        self._gossiper = gossiper
        self._publisher = publisher
        self._accepting = threading.Semaphore(_MAX_ACCEPTING)
        # It is not the gossip's thread, so that a frozen peer delays no spill to the others.
        self._loop = Loop("spill", self._spill)
        if config.cache.spill:
            # A peer may be slow or frozen, so writers wait less for it than for an offload.
            last_tier, patience_s = contents.media.num_tiers - 1, config.timeouts.call_s / 8
            self._outlet = contents.add_outlet(last_tier, patience_s, self._loop.wake)
            self._loop.start()

    def close(self) -> None:
        self._loop.close(wait=False)

    def send(self, spill: Spill, pin: Pin | None = None) -> list[bytes]:
        """Returns the keys that the peer now has, which are then spare here."""
        try:
            deadline = time.monotonic() + self._timeouts.pull_s + self._timeouts.call_s
            peer, own = (self._gossiper.shards[each] for each in (spill.peer, self._incarnation))
            sender = replace(own, stats=None, ranks=(), stored=())
            answer = self._remotes.peers.find(peer, deadline).accept_spill(sender, spill, pin)
        except (KVClusterError, KeyError) as error:
            self._counters.add("failed_spills")
            logger.warning("a spill failed: %s", one_line(error))
            self._gossiper.hear({spill.peer: b""})
            return []
        accepted = list(compress(spill.keys, answer.has))
        with self._contents as store:
            store.spills.mark_spare(accepted)
            self._gossiper.hear({spill.peer: answer.gossip})
        return accepted

    def accept(self, sender: ShardRecord, spill: Spill, pin: Pin | None) -> SpillAnswer:
        contents = self._contents
        if spill.peer != self._incarnation or contents.is_draining:
            raise UnavailableError("the shard has restarted, or is draining")
        if not self._accepting.acquire(timeout=self._timeouts.heartbeat_s):
            raise UnavailableError("the shard is busy with other spills")
        try:
            with contextlib.suppress(TransferError):  # it has been counted
                self._counters.add("taken_bytes", self._fetch(sender, spill))
        finally:
            self._accepting.release()
        with contents as store:
            has = store.has(spill.keys)
            has = contents.pins.extend(pin.name, pin.keys, pin.ttl_s) if pin else has
        self._publisher.sync(wait=True)  # before the sender may evict its copy
        return SpillAnswer(has, self._gossiper.tell())

    def _spill(self) -> None:
        contents = self._contents
        while not self._loop.is_closed:
            with contents as store:
                wanted_bytes = self._outlet.wanted_bytes
                spill = None if contents.is_draining else store.spills.plan(wanted_bytes)
                if spill is None:
                    self._outlet.end_round(is_fruitless=True)
                    return
                sizes = dict(zip(spill.keys, store.sizes_of(spill.keys), strict=True))
                self._outlet.begin_round()
            accepted = []
            try:
                accepted = self.send(spill)
            finally:
                with contents:
                    self._outlet.end_round(is_fruitless=not accepted)
            if not accepted:
                return
            self._counters.add("spilled_bytes", sum(map(sizes.__getitem__, accepted)))

    def _fetch(self, sender: ShardRecord, spill: Spill) -> int:
        """Returns the bytes that it stored."""
        contents, began_at = self._contents, time.monotonic()
        deadline = began_at + self._timeouts.pull_s
        with contents as store:  # what is here gains the priority, and stops being spare
            present = store.has(spill.keys)
            store.begin_spill(self._mover.new_lease(), spill.part(present))
        spill = spill.part(not each for each in present)
        if not spill.keys:
            return 0
        with contextlib.closing(self._remotes.begin_read(sender, spill.keys, deadline)) as read:
            granted = spill.part(read.tier_of(at) is not None for at in range(len(spill.keys)))

            def reserve(store: TieredStore, lease_id: LeaseId, _: Container[int]) -> Reservation:
                admits = cache(partial(contents.admits, began_at=began_at))
                admitted = [] if contents.is_draining else takewhile(admits, granted.origins)
                return store.begin_spill(lease_id, granted.part(True for _ in admitted))

            with self._mover.move(read, read.granted, reserve, deadline) as moved:
                return moved.bytes_by_path.total()
