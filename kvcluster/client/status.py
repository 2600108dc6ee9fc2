"""A deployment's state as plain data, the same for `Cluster.status` and `kvcluster status`."""

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from kvcluster.index.members import Members
from kvcluster.protocol.records import OTHER_TENANTS, ShardRecord

_MAX_TENANTS = 32


def describe(name: str, index_kind: str, members: Members) -> dict[str, Any]:
    shards = list(members.shards.values())
    block_sizes = [members.geometry.layout.block_size] if members.geometry else []
    return {
        "name": name,
        "index": index_kind,
        "model": members.geometry.model.name if members.geometry else None,
        "block_size": next(iter(block_sizes or [shard.block_size for shard in shards]), None),
        "models": _models(members),
        "tenants": _tenants(shards),
        "shards": [_shard(shard) for shard in shards],
        "workers": [
            {
                "name": worker.name,
                "endpoint": worker.endpoint,
                "labels": worker.labels,
                "adapters": worker.adapters,
                "model": worker.profile.model,
                "weights": worker.profile.namespace.weights,
                "shards": list(worker.shards),
            }
            for worker in members.workers.values()
        ],
    }


def _models(members: Members) -> dict[str, dict[str, int]]:
    models: defaultdict[str, Counter[str]] = defaultdict(
        lambda: Counter(pool_bytes=0, host_bytes=0, disk_bytes=0, workers=0)
    )
    for worker in members.workers.values():
        models[worker.profile.model]["workers"] += 1
    for stats in filter(None, (shard.stats for shard in members.shards.values())):
        tiers = ("pool_bytes", stats), ("host_bytes", stats.host), ("disk_bytes", stats.disk)
        for field, tier in tiers:
            for model, num_bytes in tier.models.items() if tier else ():
                models[model][field] += num_bytes
    return {model: dict(totals) for model, totals in sorted(models.items())}


def _tenants(shards: list[ShardRecord]) -> dict[str, dict[str, int]]:
    """Adds up the shards' lists, and keeps to the largest and the most hit."""
    used, hits = Counter[str](), Counter[str]()
    for stats in filter(None, (shard.stats for shard in shards)):
        for name, tenant in stats.tenants.items():
            used[name] += tenant.used_bytes
            hits[name] += tenant.hit_tokens
    listed = dict((*used.most_common(_MAX_TENANTS // 2), *hits.most_common(_MAX_TENANTS // 2)))
    for name in used.keys() - listed.keys() - {OTHER_TENANTS}:
        used[OTHER_TENANTS] += used.pop(name)
        hits[OTHER_TENANTS] += hits.pop(name)
    return {
        name: {"used_bytes": size, "hit_tokens": hits[name]} for name, size in used.most_common()
    }


def _shard(shard: ShardRecord) -> dict[str, Any]:
    return {
        "name": shard.name,
        "node": shard.placement.node,
        "node_id": shard.placement.node_id,
        "gpu": shard.placement.gpu,
        "pid": shard.pid,
        "incarnation": shard.incarnation.hex(),
        "draining": shard.draining,
        **(asdict(shard.stats) if shard.stats else {}),
    }
