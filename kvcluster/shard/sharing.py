"""This shard's part in the one logical cache: what it tells its peers, gives them and takes."""

import contextlib
import logging
import threading
import time
from collections.abc import Collection
from dataclasses import replace

from msgspec import msgpack

from kvcluster.config.schema import Config
from kvcluster.errors import KVClusterError, UnavailableError, one_line
from kvcluster.index.directory import Directory
from kvcluster.index.records import ShardRecord
from kvcluster.metrics.counters import Counters
from kvcluster.shard.api import Taken
from kvcluster.shard.contents import Contents
from kvcluster.shard.orders import Pin
from kvcluster.shard.pins import Pins
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.puller import PeerFinder, Puller
from kvcluster.store.spilling import Report, Spill

logger = logging.getLogger(__name__)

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
        self._closed = False

    def start(self, publisher: Publisher) -> None:
        self._publisher = publisher
        threading.Thread(target=self._run, name="kvcluster-spill", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._contents.filled.set()

    def report(self) -> bytes:
        """Empty from a shard that takes nothing. MessagePack, since JSON has no infinity."""
        if self._contents.geometry is None or self._contents.is_draining:
            return b""
        with self._contents as pool:
            report = self._contents.spills[-1].report()
            if len(self._contents.stores) > 1:  # it is the pool's policy that sees requests
                report = replace(report, news=pool.policy.news())
        return msgpack.encode(report)

    def stored(self, incarnation: bytes, keys: list[bytes]) -> None:
        if incarnation == self._incarnation:
            # A pool's copy still goes down as any other does: a promotion is cheaper than a pull.
            with self._contents:
                self._contents.spills[-1].lent(keys)

    def take(self, giver: ShardRecord, spill: Spill, pin: Pin | None) -> Taken:
        if spill.peer != self._incarnation or self._contents.is_draining:
            raise UnavailableError("the shard has restarted, or is draining")
        self._counters.add("taken_bytes", self._puller.take(giver, spill))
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
            self._hear({k: v for k, v in self._reports.items() if k != spill.peer})
            return []
        taken = [key for key, there in zip(spill.keys, answer.has, strict=True) if there]
        with self._contents:
            for store in self._contents.stores:
                store.mark_spare(taken)
            if answer.report:
                self._hear(self._reports | {spill.peer: _REPORT.decode(answer.report)})
        return taken

    def ask_peers(self, leaving: Collection[bytes]) -> dict[bytes, Report]:
        """Hears from the peers themselves, for a drain, which cannot wait for heartbeats."""
        with contextlib.suppress(UnavailableError):
            self._directory.refresh()
        self._peers = self._directory.last_known().shards
        reports = {}
        for incarnation, peer in self._peers.items():
            if incarnation != self._incarnation and incarnation not in leaving:
                deadline = time.monotonic() + self._timeouts.call_s
                with contextlib.suppress(KVClusterError):
                    if report := self._find_peer(peer, deadline).report():
                        reports[incarnation] = _REPORT.decode(report)
        self._hear(reports)
        return reports

    def _run(self) -> None:
        contents, next_hearing_at = self._contents, 0.0
        while not self._closed:
            contents.filled.wait(next_hearing_at - time.monotonic())
            contents.filled.clear()
            if is_due := time.monotonic() >= next_hearing_at:
                next_hearing_at = time.monotonic() + self._timeouts.heartbeat_s
            if self._closed or contents.geometry is None or contents.is_draining:
                continue
            try:
                if is_due:
                    self._read_registry()
                self._spill()
            except Exception:  # this thread must outlive any one failure
                if not self._closed:
                    logger.exception("spilling failed")

    def _read_registry(self) -> None:
        with contextlib.suppress(UnavailableError):  # the publisher reports the index's failures
            self._peers = self._directory.refresh().shards
            self._hear(
                {
                    incarnation: _REPORT.decode(peer.report)
                    for incarnation, peer in self._peers.items()
                    if peer.report and incarnation != self._incarnation
                }
            )

    def _spill(self) -> None:
        while self._spills_on and not (self._closed or self._contents.is_draining):
            with self._contents:
                spill = self._contents.spills[-1].plan()
            if spill is None or not (taken := self.give(spill)):
                return
            self._counters.add("spilled_bytes", sum(map(self._contents.page_bytes, taken)))

    def _hear(self, reports: dict[bytes, Report]) -> None:
        with self._contents:
            self._reports = {
                peer: max(self._reports.get(peer, report), report, key=lambda each: each.number)
                for peer, report in reports.items()
            }
            for spills in self._contents.spills:
                spills.hear(self._reports)

    def _own_record(self) -> ShardRecord:
        return replace(self._peers[self._incarnation], report=b"", stats=None, ranks=(), stored=())
