"""`kvcluster drain`."""

import json
import os
from dataclasses import asdict

from kvcluster.client.adapters import ClusterControls
from kvcluster.client.cluster import Cluster
from kvcluster.config.schema import REDIS_URL_VARIABLE
from kvcluster.config.sizes import format_size
from kvcluster.deploy.entry import connect
from kvcluster.deploy.nearby import nearby_deployment, nearby_shards
from kvcluster.errors import DeploymentError


def run(
    shard: str | None,
    node: int | None,
    *,
    name: str | None,
    redis_url: str | None,
    timeout_s: float,
    undo: bool,
    as_json: bool,
) -> None:
    """With neither `shard` nor `node`, it takes the node of this machine."""
    is_here = shard is None and node is None
    if is_here and not (redis_url or os.environ.get(REDIS_URL_VARIABLE)):
        name, redis_url = nearby_deployment(name)
    elif is_here and name is None and len(names := set(nearby_shards().values())) == 1:
        [name] = names  # its Redis may serve other deployments too
    with connect(name, redis_url=redis_url) as cluster:
        node = _this_node(cluster) if is_here else node
        if undo:
            cluster.undrain(shard, node=node)
            shards = cluster.status()["shards"]
            back = [s["name"] for s in shards if s["name"] == shard or s["node"] == node]
            print(json.dumps({"shards": back}) if as_json else f"Back at work: {', '.join(back)}.")
            return
        drained = cluster.drain(shard, node=node, timeout_s=timeout_s)
        live = ClusterControls(cluster).live_shards()
    disks = [s.stats.disk for s in live if s.name in drained.shards and s.stats and s.stats.disk]
    text = (
        f"Drained {', '.join(drained.shards)}: {format_size(drained.moved_bytes)} went to peers, "
        f"and {format_size(drained.left_bytes)} is on no peer."
    )
    if any(disk.state != "failed" for disk in disks):
        text += " Pages on disk stay there, and serve again when their shard returns."
    print(json.dumps(asdict(drained)) if as_json else text)


def _this_node(cluster: Cluster) -> int:
    sockets, shards = nearby_shards(), ClusterControls(cluster).live_shards()
    nodes = sorted({each.placement.node for each in shards if each.socket in sockets})
    if not nodes:
        raise DeploymentError(f"{cluster.name!r} has no live shard on this machine")
    if len(nodes) > 1:
        raise DeploymentError(
            f"nodes {', '.join(map(str, nodes))} are on this machine; choose one with --node"
        )
    return nodes[0]
