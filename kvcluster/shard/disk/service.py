"""Puts the parts of a shard's disk tier together."""

from kvcluster.config.schema import Config
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.records import DiskTierStats, Placement
from kvcluster.shard.contents import Contents
from kvcluster.shard.disk.health import Health
from kvcluster.shard.disk.keeper import DiskKeeper
from kvcluster.shard.disk.reader import DiskReader
from kvcluster.shard.disk.writer import DiskWriter
from kvcluster.shard.publisher import Publisher


class DiskService:
    def __init__(
        self, config: Config, placement: Placement, contents: Contents, counters: Counters
    ) -> None:
        self._config = config
        self._contents = contents
        self._health = Health(counters)
        self.keeper = DiskKeeper(config, placement, contents, self._health)
        # Half, so that the load's own deadline leaves time to ask another holder.
        self.reader = DiskReader(contents, self.keeper, self._health, config.timeouts.pull_s / 2)

    def start(self, publisher: Publisher) -> None:
        rate = self._config.pool.disk_write_rate
        self._writer = DiskWriter(self._contents, self.keeper, publisher, self._health, rate)
        self.keeper.start(publisher)

    def flush(self) -> None:
        self._writer.flush(self._config.timeouts.flush_s)

    def close(self) -> None:
        for part in (self._writer, self.keeper):
            part.close()

    def stats(self) -> DiskTierStats:
        keeper = self.keeper
        with self._contents as store:
            use, queued_pages = store.disk_use(), store.write_behind.num_pages
        return DiskTierStats(
            pool_bytes=use.capacity_bytes,
            used_bytes=use.used_bytes,
            pages=use.num_pages,
            leases=use.num_leases,
            sub_pools=use.bytes_by_band,
            models=use.bytes_by_model,
            path=keeper.path,
            state=keeper.state,
            failure=keeper.trouble or self._health.failure,
            queued_pages=queued_pages,
        )
