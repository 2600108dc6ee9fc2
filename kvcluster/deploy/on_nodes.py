"""Runs a function on a chosen Ray node, since only a process there can reach its shards."""

from collections.abc import Callable
from typing import Any

import ray

from kvcluster.errors import DeploymentError, UnavailableError
from kvcluster.shard.placement import Node
from kvcluster_actors.calls import result
from kvcluster_actors.nodes import live_nodes, options_on

__all__ = ["live_nodes", "node_with", "start_on"]


def node_with(node_id: str) -> Node:
    for node in live_nodes():
        if node.id == node_id:
            return node
    raise DeploymentError(f"this Ray cluster has no node {node_id[:8]}; is RAY_ADDRESS right?")


def start_on(
    node: Node, function: Callable[..., Any], *arguments: object, timeout_s: float
) -> Callable[[], Any]:
    """Returns at once, with a function that waits for the result. The task sees every GPU."""
    has_gpus = bool(node.num_gpus)
    # A worker that Ray kept for the next task would keep its CUDA context too.
    task = ray.remote(max_calls=int(has_gpus), max_retries=0)(function)
    pending = task.options(**options_on(node, has_gpus)).remote(*arguments)

    def wait() -> Any:
        try:
            return result(pending, timeout_s, f"the task on node {node.id[:8]}")
        except UnavailableError:
            ray.cancel(pending, force=True)
            raise

    return wait
