"""What `kvcluster doctor` checks on one machine. It needs no Ray, and changes nothing."""

import os
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from kvcluster.config.schema import REDIS_URL_VARIABLE, Config
from kvcluster.config.sizes import format_size
from kvcluster.config.urls import redact
from kvcluster.copy import host_copy
from kvcluster.errors import ConfigError, KVClusterError, one_line
from kvcluster.index.opening import MEMORY_SCHEME
from kvcluster.index.redis_server import RedisServer
from kvcluster.memory.cuda import import_cupy
from kvcluster.memory.device import require_fit
from kvcluster.memory.gpus import visible_gpus
from kvcluster.memory.host import SHARED_MEMORY_FOLDER, available_bytes
from kvcluster.protocol.records import ShardRecord
from kvcluster.rpc.sockets import connect_local
from kvcluster.shard.media import gpu_transfer_bytes

Status = Literal["ok", "warn", "fail", "skip"]
_Verdict = tuple[Status, str] | tuple[Status, str, str]


@dataclass(frozen=True)
class Finding:
    check: str
    where: str
    status: Status
    detail: str
    fix: str | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What the deployment expects of it."""

    name: str
    node_id: str | None
    on_gpus: bool
    num_gpus: int
    shards: Sequence[ShardRecord] = ()
    """All of the deployment's live ones."""


def examine(config: Config, machine: Machine) -> list[Finding]:
    own = [each for each in machine.shards if each.placement.node_id == machine.node_id]
    planned = machine.num_gpus if machine.on_gpus else config.placement.shards_per_node
    to_start = max(planned - len(own), 0)
    cuda = _cuda(config, machine, has_started=bool(own))
    verdicts = {
        "redis": redis_verdict(config),
        "cuda": cuda,
        "nccl": _nccl(config, has_cuda=cuda[0] == "ok"),
        "shared_memory": _shared_memory(config, machine.on_gpus, to_start),
        "host_memory": _host_memory(config, to_start),
        "host_copy": _host_copy(machine.on_gpus),
    }
    found = [Finding(check, machine.name, *verdict) for check, verdict in verdicts.items()]
    return [*found, *_links(config, machine, own)]


def redis_verdict(config: Config) -> _Verdict:
    if config.redis_url.startswith(MEMORY_SCHEME):
        return "skip", "local mode keeps the index in memory"
    try:
        server = RedisServer(config.redis_url, config.timeouts.call_s)
        with server.client:
            server.require_usable()
            with server.guarded() as client:
                began_at = time.perf_counter()
                info: Any = client.info()
                seconds = time.perf_counter() - began_at
    except ConfigError as error:
        return "fail", str(error), "use a single Redis server, 7.0 or newer"
    except KVClusterError as error:
        fix = (
            "start Redis where every node reaches it, and put its address and password in "
            f"redis_url or {REDIS_URL_VARIABLE}"
        )
        return "fail", str(error), fix
    detail = f"{info['redis_version']} at {redact(config.redis_url)}, {seconds * 1000:.1f} ms"
    if info.get("maxmemory") and info["used_memory"] > 0.9 * info["maxmemory"]:
        return "warn", f"{detail}; its memory is over 90% full", "raise its maxmemory"
    if seconds > config.timeouts.index_s:
        return "warn", f"{detail}; lookups would time out", "raise timeouts.index_s"
    return "ok", detail


def _cuda(config: Config, machine: Machine, has_started: bool) -> _Verdict:
    if not machine.on_gpus:
        return "skip", "its pools are in shared memory"
    gpus = visible_gpus()
    if len(gpus) < max(machine.num_gpus, 1):
        fix = (
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, and start a container with --gpus all; "
            "or set pool.device to cpu"
        )
        return "fail", f"CUDA finds {len(gpus)} GPUs, of {machine.num_gpus or 'at least 1'}", fix
    try:
        cupy = import_cupy()
        version = cupy.cuda.runtime.runtimeGetVersion()
        # A context on each GPU takes memory, which running shards and engines may need.
        for ordinal, gpu in enumerate(() if has_started else gpus):
            with cupy.cuda.Device(ordinal):
                free = cupy.cuda.runtime.memGetInfo()[0]
            try:
                require_fit(config.pool.size, gpu_transfer_bytes(config), free, gpu)
            except KVClusterError as error:
                return "fail", str(error), "or lower the engine's share of the GPU"
    except Exception as error:
        fix = "pip install 'kvcluster[cuda13]', or cuda12 if nvidia-smi shows CUDA 12"
        return "fail", one_line(error), fix
    return "ok", f"{len(gpus)} GPUs, CUDA {version // 1000}.{version % 1000 // 10}"


def _nccl(config: Config, has_cuda: bool) -> _Verdict:
    if not (has_cuda and config.transfer.nccl):
        return "skip", "transfer.nccl is off" if has_cuda else "it needs GPU pools"
    try:
        return "ok", f"version {import_module('cupy.cuda.nccl').get_version()}"
    except Exception as error:
        fix = "pip install nvidia-nccl-cu13 (or -cu12), or set transfer.nccl to false"
        return "warn", f"cupy cannot load it, so pulls use TCP: {one_line(error)}", fix


def _shared_memory(config: Config, on_gpus: bool, to_start: int) -> _Verdict:
    fix = f"enlarge {SHARED_MEMORY_FOLDER} (docker run --shm-size), or lower pool.size"
    if not os.access(SHARED_MEMORY_FOLDER, os.W_OK):
        return "fail", f"{SHARED_MEMORY_FOLDER} is not writable", "mount a tmpfs there"
    free = shutil.disk_usage(SHARED_MEMORY_FOLDER).free
    return _room(free, 0 if on_gpus else to_start * config.pool.size, fix)


def _host_memory(config: Config, to_start: int) -> _Verdict:
    if not config.pool.host_size:
        return "skip", "there is no host tier"
    fix = "raise the container's memory limit, or lower pool.host_size"
    return _room(available_bytes(), to_start * config.pool.host_size, fix)


def _host_copy(on_gpus: bool) -> _Verdict:
    if on_gpus:
        return "skip", "its pools are on GPUs"
    if host_copy.is_compiled():
        return "ok", "compiled"
    fix = "install a C compiler and Python's headers, then install kvcluster again"
    return "warn", "it was not compiled, so saves and loads take numpy, which is slower", fix


def _room(free: int, needed: int, fix: str) -> _Verdict:
    detail = f"{format_size(free)} free"
    if needed:
        detail += f", and shards that have yet to start need {format_size(needed)}"
    return ("fail", detail, fix) if needed > free else ("ok", detail)


def _links(config: Config, machine: Machine, own: list[ShardRecord]) -> Iterator[Finding]:
    for shard in machine.shards:
        verdict = _link(shard, own, config.timeouts.call_s)
        yield Finding("link", f"{machine.name} -> {shard.name}", *verdict)


def _link(shard: ShardRecord, own: list[ShardRecord], timeout_s: float) -> _Verdict:
    host, port = shard.tcp_address
    began_at = time.perf_counter()
    try:
        socket.create_connection((host, port), timeout_s).close()
    except OSError as error:
        fix = "let Ray's nodes reach each other on every TCP port: a shard picks a free one"
        return "fail", f"cannot connect to {host}:{port}: {one_line(error)}", fix
    detail = f"connects in {(time.perf_counter() - began_at) * 1000:.1f} ms"
    if shard in own:
        try:
            connect_local(shard.socket, timeout_s).close()
        except OSError as error:
            fix = "run engines in the shard's container, and as its user"
            return "fail", f"its local socket is out of reach: {one_line(error)}", fix
    speeds = [each.link_speeds.get(f"node{shard.placement.node}", 0.0) for each in own]
    if any(speeds):
        detail += f"; pulls ran at {format_size(max(speeds))}/s"
    return "ok", detail
