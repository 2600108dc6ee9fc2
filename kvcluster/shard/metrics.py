"""A shard's state as metrics, and as a line for its log."""

from collections.abc import Iterable, Mapping
from typing import get_args

from kvcluster.config.sizes import format_size
from kvcluster.metrics import catalogue
from kvcluster.metrics.catalogue import Metric, Series
from kvcluster.protocol.records import DiskState, RankRecord, ShardStats, TierStats
from kvcluster.shard.tenants import ExportedTenants, Tenants

_MAX_NAMED_RANKS = 4
_MAX_NAME = 48
_RENAMED: dict[str, Series] = {
    "promoted_bytes": (catalogue.PULLED_BYTES, ("host",)),
    "evictions": (catalogue.EVICTIONS, ("pool",)),
    "host_evictions": (catalogue.EVICTIONS, ("host",)),
    "disk_evictions": (catalogue.EVICTIONS, ("disk",)),
    "disk_read_bytes": (catalogue.DISK_BYTES, ("read",)),
    "disk_written_bytes": (catalogue.DISK_BYTES, ("written",)),
    "expired_leases": (catalogue.EXPIRED_LEASES, ()),
    "stale_hints": (catalogue.STALE_ANSWERS, ()),
    "index_failures": (catalogue.INDEX_FAILURES, ()),
}
_LABELLED = {"pulled_bytes": catalogue.PULLED_BYTES, "failed_pulls": catalogue.FAILED_PULLS}


def metric_values(stats: ShardStats, num_ranks: int) -> dict[Series, int]:
    """Each counter's total and each gauge's value."""
    found = {_series(name): count for name, count in stats.counters.items()}
    found[catalogue.ATTACHED_RANKS, ()] = num_ranks
    found[catalogue.REFUSED_WORKERS, ()] = len(stats.refused_workers)
    for name, tier in _tiers(stats).items():
        found[catalogue.CAPACITY_BYTES, (name,)] = tier.pool_bytes
        found[catalogue.USED_BYTES, (name,)] = tier.used_bytes
        found[catalogue.LEASES, (name,)] = tier.leases
        for sub_pool, num_bytes in tier.sub_pools.items():
            found[catalogue.SUB_POOL_BYTES, (name, sub_pool)] = num_bytes
    if disk := stats.disk:
        found[catalogue.DISK_QUEUED_PAGES, ()] = disk.queued_pages
        for state in get_args(DiskState):
            found[catalogue.DISK_STATE, (state,)] = int(state == disk.state)
    return found


def tenant_values(
    stats: ShardStats, tenants: Tenants, exported: ExportedTenants
) -> dict[Series, int]:
    capacity = sum(tier.pool_bytes for tier in _tiers(stats).values())
    found: dict[Series, int] = {}
    for name, tenant in exported.of(tenants, capacity).items():
        found[catalogue.TENANT_BYTES, (name,)] = tenant.used_bytes
        found[catalogue.TENANT_HIT_TOKENS, (name,)] = tenant.hit_tokens
    return found


def describe_ranks(ranks: Iterable[RankRecord]) -> str:
    # A worker's name is the user's text, and may have a line break in it.
    names = sorted(
        f"{each.worker[:_MAX_NAME]!r} rank {each.rank}/{each.num_ranks}" for each in ranks
    )
    if len(names) > _MAX_NAMED_RANKS:
        names[_MAX_NAMED_RANKS:] = [f"{len(names) - _MAX_NAMED_RANKS} more"]
    return ", ".join(names) or "no engine"


def status_line(stats: ShardStats, values: Mapping[Series, int]) -> str:
    def total(metric: Metric) -> int:
        return sum(value for (each, _), value in values.items() if each is metric)

    fills = (
        f"{name} {format_size(tier.used_bytes)} of {format_size(tier.pool_bytes)}"
        for name, tier in _tiers(stats).items()
    )
    return (
        f"{', '.join(fills)}; {total(catalogue.HIT_TOKENS):,} hit tokens, "
        f"{total(catalogue.MISSES):,} misses, {format_size(total(catalogue.PULLED_BYTES))} pulled, "
        f"{total(catalogue.EVICTIONS):,} evictions, {total(catalogue.LEASES):,} leases"
    )


def _tiers(stats: ShardStats) -> dict[str, ShardStats | TierStats]:
    tiers: dict[str, ShardStats | TierStats | None]
    tiers = {"pool": stats, "host": stats.host, "disk": stats.disk}
    return {name: tier for name, tier in tiers.items() if tier}


def _series(counter: str) -> Series:
    what, _, label = counter.partition(".")
    if what in _LABELLED:
        return _LABELLED[what], (label,)
    if counter in _RENAMED:
        return _RENAMED[counter]
    if counter.endswith("_bytes"):
        return catalogue.MOVED_BYTES, (counter.removesuffix("_bytes"),)
    return catalogue.EVENTS, (counter,)
