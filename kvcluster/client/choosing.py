"""Finds the shard that a rank should attach to."""

import contextlib
import sys
from itertools import groupby

from kvcluster.errors import DeploymentError
from kvcluster.index.records import ShardRecord
from kvcluster.rpc.sockets import connect_local


def choose_shard(
    shards: list[ShardRecord],
    node: int | None,
    slot: int | None,
    gpu: str | None,
    *,
    worker: str,
    rank: int,
) -> ShardRecord:
    """Among those asked for on this machine: the one on `gpu`, on our Ray node, least attached."""
    asked = [
        shard
        for shard in shards
        if node in (None, shard.placement.node) and slot in (None, shard.placement.slot)
    ]
    if not asked:
        live = ", ".join(shard.name for shard in shards) or "none"
        raise DeploymentError(f"no live shard matches node={node}, shard={slot}; live: {live}")
    ray_node = _own_ray_node()

    def distance(shard: ShardRecord) -> tuple[bool, bool, bool]:
        return shard.placement.gpu != gpu, shard.placement.node_id != ray_node, shard.draining

    for _, equals in groupby(sorted(asked, key=distance), distance):
        if reachable := list(filter(_is_reachable, equals)):
            # An engine's ranks start together, and may or may not see each other yet. Counting
            # only other engines gives them all one order, in which each takes its own place.
            reachable.sort(key=lambda shard: sum(each.worker != worker for each in shard.ranks))
            return reachable[rank % len(reachable)]
    raise DeploymentError(
        f"cannot reach {', '.join(shard.name for shard in asked)} from this process; an engine "
        "maps its shard's pool, so it must run on that shard's machine, as the same user"
    )


def _is_reachable(shard: ShardRecord) -> bool:
    with contextlib.suppress(OSError), connect_local(shard.socket, shard.read_timeouts().call_s):
        return True
    return False


def _own_ray_node() -> str | None:
    ray = sys.modules.get("ray")  # only if the caller uses Ray anyway
    return ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else None
