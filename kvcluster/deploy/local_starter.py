"""Starts a local cluster's Redis, Ray nodes and deployment, then waits for its keeper to end it.

It runs in the environment that local.py prepares, which is what keeps Ray on loopback.
"""

import importlib.util
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import msgspec
import ray
from ray.cluster_utils import Cluster

from kvcluster.config.files import load_config
from kvcluster.config.schema import Config
from kvcluster.deploy import on_ray
from kvcluster.deploy.local_networks import inside
from kvcluster.deploy.local_plan import Plan, Started, StartResult
from kvcluster.errors import DeploymentError, KVClusterError, UnavailableError, one_line
from kvcluster.index.opening import MEMORY_SCHEME
from kvcluster.index.redis.server import RedisServer
from kvcluster.memory.gpus import visible_gpus
from kvcluster.shard.placement import LOCAL_GPUS_LABEL, LOCAL_NODE_LABEL

_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum: no KV goes there
_RESTART_S = 1.0


def main() -> None:
    plan = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Plan)
    alive: list[object] = []
    with open(int(sys.argv[2]), "wb") as replies:
        try:
            outcome = StartResult(started=_start(plan, alive))
        except KVClusterError as error:
            outcome = StartResult(error_class=type(error).__name__, error=str(error))
        except Exception as error:
            outcome = StartResult(error=f"the local cluster did not start: {one_line(error)[:500]}")
        replies.write(msgspec.json.encode(outcome) + b"\n")
    while True:
        signal.pause()


def _start(plan: Plan, alive: list[object]) -> Started:
    if plan.redis_server:
        redis_url = _start_redis(plan.redis_server, plan.scratch)
    else:
        redis_url = f"{MEMORY_SCHEME}kvcluster/{Path(plan.scratch).name}/index"
    config = None if plan.config is None else load_config(plan.config | {"redis_url": redis_url})
    cluster = Cluster(shutdown_at_exit=False)
    alive.append(cluster)
    for number in range(plan.nodes):
        gpus = _gpu_ordinals(config or Config(), number)
        labels = {LOCAL_NODE_LABEL: str(number), **(config.placement.node_labels if config else {})}
        if gpus:
            labels[LOCAL_GPUS_LABEL] = ".".join(map(str, gpus))
        options: dict[str, object] = (
            {"include_dashboard": plan.dashboard, "dashboard_port": 0} if not number else {}
        )
        if plan.networks:
            options["node_ip_address"] = plan.networks[number].address
        with inside(plan.networks[number].namespace) if plan.networks else nullcontext():
            cluster.add_node(
                num_cpus=1,
                num_gpus=len(set(gpus)),
                labels=labels,
                object_store_memory=_OBJECT_STORE_BYTES,
                dashboard_agent_listen_port=0,
                **options,
            )
    own_address = {"_node_ip_address": plan.networks[0].address} if plan.networks else {}
    ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False, **own_address)
    if not plan.redis_server:
        alive.append(on_ray.host_memory_index(redis_url.removeprefix(MEMORY_SCHEME)))
    control, warnings = "", list[str]()
    if config:
        control = on_ray.start(config, plan.geometry, warnings.append, needs_every_disk=True)
    dashboard_url = f"http://{cluster.webui_url}" if plan.dashboard else None
    return Started(
        ray_address=cluster.address,
        dashboard_url=dashboard_url,
        redis_url=redis_url,
        control=control,
        warnings=warnings,
    )


def _gpu_ordinals(config: Config, node: int) -> list[int]:
    """Deals the machine's GPUs out to the nodes, going round again when they run out."""
    if config.pool.device == "cpu" or not visible_gpus():
        return []
    if config.pool.device == "auto" and not importlib.util.find_spec("cupy"):
        return []
    per_node = config.placement.shards_per_node
    return [(node * per_node + slot) % len(visible_gpus()) for slot in range(per_node)]


def _start_redis(program: str, scratch: str) -> str:
    """On a socket file in the scratch folder, which only this user can enter."""
    socket = os.path.join(scratch, "redis.sock")
    command = [program, "--port", "0", "--unixsocket", socket, "--save", ""]
    process = subprocess.Popen(command)
    server, deadline = RedisServer(f"unix://{socket}", timeout_s=5), time.monotonic() + 20
    while True:
        try:
            server.require_usable()
        except UnavailableError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise DeploymentError(f"{program} did not start") from None
            time.sleep(0.02)
        else:
            server.close()
            threading.Thread(target=_keep_running, args=(process, command), daemon=True).start()
            return server.address


def _keep_running(process: subprocess.Popen[bytes], command: list[str]) -> None:
    """Nobody else could restart a private Redis."""
    while True:
        process.wait()
        time.sleep(_RESTART_S)
        process = subprocess.Popen(command)


if __name__ == "__main__":
    main()
