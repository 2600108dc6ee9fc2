"""One incarnation of a shard: its pool, and the services around it. It needs no Ray."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from kvcluster.config.schema import Config
from kvcluster.errors import KVClusterError, TransferError
from kvcluster.index.directory import Directory
from kvcluster.index.interface import INCARNATION_BYTES
from kvcluster.index.mail import open_mail
from kvcluster.index.opening import open_index
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.host import HostMemory
from kvcluster.memory.mapping import PoolMemory, export_pool
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.engine import EngineApi, PeerApi
from kvcluster.protocol.records import Geometry, HostTierStats, Placement, ShardRecord, ShardStats
from kvcluster.rpc.calls import proxy, serve
from kvcluster.shard.commands import Steward
from kvcluster.shard.contents import Contents
from kvcluster.shard.demoter import Demoter
from kvcluster.shard.draining import Drainer
from kvcluster.shard.inbox import Inbox
from kvcluster.shard.lender import Lender
from kvcluster.shard.link_speeds import Gauges
from kvcluster.shard.loader import Loader
from kvcluster.shard.pins import Pins
from kvcluster.shard.promoter import Promoter
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.pull_policy import Weigher
from kvcluster.shard.puller import PeerFinder, Puller
from kvcluster.shard.sessions import EngineService, Roster
from kvcluster.shard.sharing import Sharing
from kvcluster.shard.tiers import TierMemory
from kvcluster.shard.transports import Transports
from kvcluster.store.invalidation import Fences, Selector
from kvcluster.store.store import Store
from kvcluster.transport.nccl.cupy_fabric import LINK_BYTES, CupyFabric
from kvcluster.transport.nccl.links import NcclLinks
from kvcluster.transport.tcp.server import TcpServer

logger = logging.getLogger(__name__)


class Shard:
    def __init__(
        self,
        config: Config,
        placement: Placement,
        host: str,
        control: str,
        find_peer: PeerFinder,
        agree: Callable[[Geometry], Geometry],
        fences: Fences | None = None,
    ) -> None:
        """Allocates the pool and starts serving, or raises and leaves nothing running.

        `agree` proposes the first engine's geometry to the deployment, and returns the one chosen.
        `fences` has the invalidations that came before the shard started.
        """
        self._config = config
        self._placement = placement
        self._control = control
        self._incarnation = incarnation = os.urandom(INCARNATION_BYTES)
        self._started_at = time.time()
        self._socket = placement.socket(config.name)
        self._counters = counters = Counters()
        self._stopped = threading.Event()
        timeouts = config.timeouts
        self.memory = memory = self._allocate()
        host_bytes = config.pool.host_size
        self.tiers = tiers = TierMemory(memory, host_bytes) if host_bytes else None
        # A save may wait for half of its call's time, and so still gets an answer.
        self.contents = contents = Contents(
            memory,
            tiers.host if tiers else None,
            timeouts.call_s / 2,
            config.cache.eviction,
            fences,
        )
        self._roster = Roster(contents, timeouts.lapse_s)
        self._pins = pins = Pins(contents)
        self._gauges = gauges = Gauges()

        with contextlib.ExitStack() as stack:
            self._links = self._open_links(memory)
            if self._links:
                stack.callback(self._links.close)
            self.lender = Lender(incarnation, contents, self._links, timeouts.lease_s)
            self._tcp = TcpServer(host, tiers or memory, self.lender, timeouts.pull_s)
            stack.callback(self._tcp.close)
            opened = open_index(config.redis_url, config.name, timeouts.index_s)
            stack.callback(opened.close)
            self._directory = directory = Directory(opened.index, time.monotonic)
            self._transports = Transports(placement, memory, self._links, timeouts.call_s)
            puller = Puller(
                incarnation, contents, find_peer, self._transports, timeouts, counters, gauges
            )
            stack.callback(puller.close)
            promoter = Promoter(contents, tiers, counters) if tiers else None
            parts = incarnation, config, contents, directory, puller, find_peer
            weigher = Weigher(*parts, gauges, counters)
            self._sharing = sharing = Sharing(*parts, pins, counters)
            self.peer_api = _joined(self.lender, sharing, weigher.verdicts)
            loader = Loader(incarnation, contents, directory, puller, promoter, weigher, timeouts)
            self.publisher = Publisher(opened.index, contents, self.describe, timeouts, counters)
            if tiers:
                publish = partial(self.publisher.sync, wait=False)
                stack.callback(Demoter(contents, tiers, publish, counters).close)
            engines = EngineService(
                incarnation,
                contents,
                self._roster,
                loader,
                self.publisher,
                agree,
                timeouts.lease_s,
                config.redis_url,
                gauges,
            )
            self.engine_counts, self.take_transfer_times = engines.counts, counters.take_times
            stack.callback(serve(self._socket, EngineApi, engines).close)
            stack.callback(
                export_pool(self._socket, memory, placement.gpu, incarnation, engines.exited).close
            )
            self.publisher.start()
            stack.callback(self.publisher.close)
            sharing.start(self.publisher)
            stack.callback(sharing.close)
            drainer = Drainer(contents, directory, sharing, pins, timeouts.call_s)
            steward = Steward(
                incarnation, contents, self._roster, loader, self.publisher, pins, drainer, counters
            )
            mail = open_mail(config.redis_url, config.name, timeouts.index_s)
            stack.callback(Inbox(mail, incarnation, steward.carry_out, counters).close)
            threading.Thread(target=self._tidy, name="kvcluster-tidy", daemon=True).start()
            stack.callback(self._stopped.set)
            self.close = stack.pop_all().close

    @property
    def incarnation(self) -> bytes:
        return self._incarnation

    def adopt(self, geometry: Geometry) -> None:
        if self.contents.geometry is None:
            self.contents.adopt(geometry)
            self.publisher.sync(wait=True, record_changed=True)

    def invalidate(self, selector: Selector, token: bytes, hold_s: float) -> int:
        num_pages = self.contents.invalidate(selector, token, hold_s)
        self._counters.add("invalidated_pages", num_pages)
        self.publisher.sync(wait=True)
        return num_pages

    def describe(self) -> ShardRecord:
        geometry = self.contents.geometry
        return ShardRecord(
            placement=self._placement,
            incarnation=self._incarnation,
            started_at=self._started_at,
            pid=os.getpid(),
            socket=self._socket,
            control=self._control,
            tcp_address=self._tcp.address,
            block_size=geometry.layout.block_size if geometry else self._config.block_size,
            boundary_interval=self._config.boundary_interval,
            timeouts=self._config.timeouts.model_dump(),
            geometry=geometry,
            ranks=self._roster.live_ranks(),
            stored=self._roster.stored_profiles(),
            draining=self.contents.is_draining,
            pull=self._config.cache.pull,
            stats=self._stats(),
        )

    def _stats(self) -> ShardStats:
        counters = self._counters.snapshot()
        used_bytes = pages = leases = pinned_bytes = 0
        sub_pools: dict[str, int] = {}
        host = None
        if self.tiers:
            host = HostTierStats(
                pool_bytes=self.tiers.host.num_bytes, used_bytes=0, pages=0, leases=0, sub_pools={}
            )
        if self.contents.geometry is not None:
            with self.contents as store:
                used_bytes, pages, leases = store.allocator.used_bytes, len(store), store.num_leases
                counters["evictions"] = store.num_evictions
                sub_pools, pinned_bytes = _sub_pools(store), self._pins.num_bytes()
                if host and self.contents.demotions:
                    below = self.contents.stores[1]
                    counters["host_evictions"] = below.num_evictions
                    counters["undemoted_evictions"] = self.contents.demotions.num_lost
                    host = HostTierStats(
                        pool_bytes=host.pool_bytes,
                        used_bytes=below.allocator.used_bytes,
                        pages=len(below),
                        leases=below.num_leases,
                        sub_pools=_sub_pools(below),
                    )
        return ShardStats(
            pool_bytes=self.memory.num_bytes,
            used_bytes=used_bytes,
            pages=pages,
            leases=leases,
            nccl_links=self._links.num_links if self._links else 0,
            counters=counters,
            sub_pools=sub_pools,
            host=host,
            pinned_bytes=pinned_bytes,
            link_bytes_per_s=self._gauges.link_speeds(),
            prefill_tokens_per_s=dict(self._gauges.prefill),
        )

    def _allocate(self) -> PoolMemory:
        size, transfer = self._config.pool.size, self._config.transfer
        if self._placement.gpu is None:
            return HostMemory.allocate(size)
        link_bytes = transfer.max_nccl_links * LINK_BYTES if transfer.nccl else 0
        return DeviceMemory.allocate(size, self._placement.gpu, link_bytes)

    def _open_links(self, memory: PoolMemory) -> NcclLinks | None:
        if not isinstance(memory, DeviceMemory) or not self._config.transfer.nccl:
            return None
        try:
            fabric = CupyFabric(memory)
        except TransferError as error:
            logger.warning("%s will pull over TCP: %s", self._placement.name, error)
            return None
        return NcclLinks(
            fabric, self._incarnation, self._config.transfer.max_nccl_links, self._counters
        )

    def _tidy(self) -> None:
        while not self._stopped.wait(self._config.timeouts.heartbeat_s):
            try:
                self._tidy_once()
            except Exception:  # this thread must outlive any one failure
                logger.exception("%s could not tidy up", self._placement.name)

    def _tidy_once(self) -> None:
        self._transports.unmap_dead()
        if self.contents.geometry is not None:
            self.lender.expire()
            with self.contents:
                self._pins.expire()
                for store in self.contents.stores:
                    self._counters.add("expired_leases", store.expire())
        with contextlib.suppress(KVClusterError):  # the publisher reports the index's failures
            self._transports.prune(self._directory.probe([])[0].shards)


def _joined(*services: object) -> PeerApi:
    """Each of its methods is that of the service that has one of the name."""

    def call(method: str, *arguments: object) -> object:
        service = next(each for each in services if hasattr(each, method))
        return getattr(service, method)(*arguments)

    return proxy(PeerApi, call)


def _sub_pools(store: Store) -> dict[str, int]:
    bands = enumerate(store.allocator.geometry.bands)
    return {band.spec.name: store.pages_by_group[group] * band.page_bytes for group, band in bands}
