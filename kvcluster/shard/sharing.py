"""This shard's part in the one logical cache: what it tells its peers, gives them and takes."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import replace

from msgspec import msgpack

from kvcluster.config.schema import Config
from kvcluster.errors import KVClusterError, UnavailableError, one_line
from kvcluster.index.directory import Directory
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.commands import Pin
from kvcluster.protocol.engine import Taken
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.pins import Pins
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.puller import PeerFinder, Puller
from kvcluster.store.spilling import Report, Spill, news_span_s, whom_to_ask

logger = logging.getLogger(__name__)

_MAX_TAKES = 8  # each holds one of the actor's threads, which invalidations need too

_REPORT = msgpack.Decoder(Report)


class Sharing:
    """Spills leave from the lowest tier and land in the peer's, since that is where pages die."""

    def __init__(
        self,
        incarnation: bytes,
        config: Config,
        contents: Contents,
        directory: Directory,
        puller: Puller,
        find_peer: PeerFinder,
        pins: Pins,
        counters: Counters,
    ) -> None:
        self._incarnation = incarnation
        self._spills_on = config.cache.spill
        self._listens = config.cache.spill or config.cache.eviction != "lru"
        self._timeouts = config.timeouts
        self._contents = contents
        self._directory = directory
        self._puller = puller
        self._find_peer = find_peer
        self._pins = pins
        self._counters = counters
        self._publisher: Publisher | None = None
        self._peers: dict[bytes, ShardRecord] = {}
        self._reports: dict[bytes, Report] = {}
        self._closed = threading.Event()
        self._takers = threading.Semaphore(_MAX_TAKES)

    def start(self, publisher: Publisher) -> None:
        self._publisher = publisher
        # Apart, so that a frozen peer's silence delays no spill to the others.
        if self._listens:
            threading.Thread(target=self._listen, name="kvcluster-hear", daemon=True).start()
        if self._spills_on:
            threading.Thread(target=self._run, name="kvcluster-spill", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._contents.filled.set()

    def report(self) -> bytes:
        """Empty from a shard that takes nothing. MessagePack, since JSON has no infinity."""
        if self._contents.geometry is None or self._contents.is_draining:
            return b""
        span_s = news_span_s(len(self._peers), self._timeouts.heartbeat_s)
        with self._contents as pool:  # it is the pool's policy that sees requests
            report = self._contents.spills[-1].report(pool.policy.news(span_s))
        return msgpack.encode(report)

    def stored(self, incarnation: bytes, keys: list[bytes]) -> None:
        if incarnation == self._incarnation:
            # A pool's copy still goes down as any other does: a promotion is cheaper than a pull.
            with self._contents:
                self._contents.spills[-1].lent(keys)

    def take(self, giver: ShardRecord, spill: Spill, pin: Pin | None) -> Taken:
        if spill.peer != self._incarnation or self._contents.is_draining:
            raise UnavailableError("the shard has restarted, or is draining")
        if not self._takers.acquire(timeout=self._timeouts.heartbeat_s):
            raise UnavailableError("the shard is busy with other spills")
        try:
            self._counters.add("taken_bytes", self._puller.take(giver, spill))
        finally:
            self._takers.release()
        has = self._pins.extend(pin) if pin else self._contents.has(spill.keys)
        if self._publisher:  # before the giver may evict its copy
            self._publisher.sync(wait=True)
        return Taken(has, self.report())

    def give(self, spill: Spill, pin: Pin | None = None) -> list[bytes]:
        """The keys that the peer now has, which are then spare here."""
        try:
            deadline = time.monotonic() + self._timeouts.pull_s + self._timeouts.call_s
            peer, own = self._peers[spill.peer], self._own_record()
            answer = self._find_peer(peer, deadline).take(own, spill, pin)
        except (KVClusterError, KeyError) as error:
            self._counters.add("failed_spills")
            logger.warning("a spill failed: %s", one_line(error))
            self._hear({spill.peer: None})
            return []
        taken = [key for key, there in zip(spill.keys, answer.has, strict=True) if there]
        with self._contents:
            for store in self._contents.stores:
                store.mark_spare(taken)
            self._hear({spill.peer: _decoded(answer.report)})
        return taken

    def ask_peers(self, leaving: Collection[bytes]) -> dict[bytes, Report]:
        """Hears from all who stay, for a drain, which cannot wait for their turns."""
        with contextlib.suppress(UnavailableError):
            self._directory.refresh()
        self._peers = self._directory.last_known().shards
        gone = {self._incarnation, *leaving}
        self._hear({each: None if each in gone else self._ask(each) for each in self._peers})
        return self._reports

    def _listen(self) -> None:
        for beat in itertools.count():
            try:
                self._listen_once(beat)
            except Exception:  # this thread must outlive any one failure
                if not self._closed.is_set():
                    logger.exception("hearing from peers failed")
            if self._closed.wait(self._timeouts.heartbeat_s):
                return

    def _listen_once(self, beat: int) -> None:
        if self._contents.geometry is None or self._contents.is_draining:
            return
        with contextlib.suppress(UnavailableError):  # the publisher reports the index's failures
            self._peers = self._directory.probe([])[0].shards
        asked = whom_to_ask(self._incarnation, self._peers, beat)
        answers = {each: self._ask(each) for each in asked}
        with self._contents:
            if not self._contents.is_draining:  # or it would offer the drain those that leave too
                self._hear(answers)
        self._contents.filled.set()

    def _ask(self, incarnation: bytes) -> Report | None:
        deadline = time.monotonic() + self._timeouts.call_s
        try:
            return _decoded(self._find_peer(self._peers[incarnation], deadline).report())
        except (KVClusterError, KeyError):
            return None

    def _run(self) -> None:
        while not self._closed.is_set():
            self._contents.filled.wait()
            self._contents.filled.clear()
            try:
                self._spill()
            except Exception:  # this thread must outlive any one failure
                if not self._closed.is_set():
                    logger.exception("spilling failed")

    def _spill(self) -> None:
        contents = self._contents
        while contents.geometry and not (self._closed.is_set() or contents.is_draining):
            with contents:
                spill = contents.spills[-1].plan()
            if spill is None or not (taken := self.give(spill)):
                return
            self._counters.add("spilled_bytes", sum(map(contents.page_bytes, taken)))

    def _hear(self, answers: Mapping[bytes, Report | None]) -> None:
        """None is from a peer that takes nothing, or is silent."""
        with self._contents:
            latest = {**self._reports, **answers}
            self._reports = {
                peer: max(self._reports.get(peer, report), report, key=lambda each: each.number)
                for peer, report in latest.items()
                if report and peer in self._peers
            }
            for spills in self._contents.spills:
                spills.hear(self._reports)

    def _own_record(self) -> ShardRecord:
        return replace(self._peers[self._incarnation], stats=None, ranks=(), stored=())


def _decoded(report: bytes) -> Report | None:
    return _REPORT.decode(report) if report else None
