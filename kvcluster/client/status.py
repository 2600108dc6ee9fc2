"""A deployment's state as plain data, the same for `Cluster.status` and `kvcluster status`."""

from dataclasses import asdict
from typing import Any

from kvcluster.index.directory import Members
from kvcluster.protocol.records import ShardRecord


def describe(name: str, index_kind: str, members: Members) -> dict[str, Any]:
    shards = list(members.shards.values())
    return {
        "name": name,
        "index": index_kind,
        "model": members.geometry.model.name if members.geometry else None,
        "block_size": shards[0].block_size if shards else None,
        "shards": [_shard(shard) for shard in shards],
        "workers": [
            {
                "name": worker.name,
                "endpoint": worker.endpoint,
                "labels": worker.labels,
                "adapters": worker.adapters,
                "weights": worker.profile.namespace.weights,
                "shards": list(worker.shards),
            }
            for worker in members.workers.values()
        ],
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
