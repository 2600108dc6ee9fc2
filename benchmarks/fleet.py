"""What a fleet of simulated shards costs real Redis and a real scheduler."""

import contextlib
import math
import random
import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer

import kvcluster
from benchmarks import peers
from benchmarks.apart import Apart
from benchmarks.race import BenchmarkError, Figure
from benchmarks.redis_servers import Clustered, Lone, cpu_seconds
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE
from benchmarks.simulated_fleet import NAME, REQUEST_BLOCKS, conversation
from kvcluster import Cluster, Request
from kvcluster.cli.main import Json
from kvcluster.index.directory import Directory
from kvcluster.index.opening import open_index

_FLEET = "benchmarks.simulated_fleet.SimulatedFleet"
_ROUTED_BLOCKS = REQUEST_BLOCKS // 2
_BUSY_REQUESTS_PER_S = 32_000 / (REQUEST_BLOCKS // 2 * BLOCK_SIZE)
"""Of a GPU that prefills 32,000 tokens a second and does nothing else, with half of each cached."""
_BUSY_SHARDS = 2
_BATCH, _BATCHES_PER_S = 16, 6
_PLANNED_LOAD = 0.5
_ROUTE_LIMIT_MS = 3.0


def run(num_shards: int, num_blocks: int, rate: float, seconds: float) -> Report:
    report = Report({"shards": num_shards, "blocks": num_blocks, "requests_per_s": rate})
    cases = {
        "tenth": (10, Lone),
        "quarter": (4, Lone),
        "whole": (1, Lone),
        "cluster": (4, Clustered),
    }
    sizes = {}
    for name, (divisor, kind) in cases.items():
        shards, blocks = max(num_shards // divisor, _BUSY_SHARDS), num_blocks // divisor
        print(f"{name}: {shards:,} shards with {blocks:,} blocks", file=sys.stderr)
        with contextlib.ExitStack() as stack:
            servers = kind(stack, logs := stack.enter_context(peers.log_folder()))
            fleet = stack.enter_context(Apart(_FLEET, (servers.url, shards, blocks), logs / "log"))
            fleet.call("counters")  # which returns once every shard has published
            cluster = stack.enter_context(kvcluster.connect(NAME, redis_url=servers.url))
            figures = _Trial(servers, fleet, cluster, shards).measure(rate, seconds)
        report.settings[f"{name}_shards"] = sizes[name] = shards
        report.figures |= {f"{name}_{figure}": each for figure, each in figures.items()}
    # A request costs a cluster more than a lone server, since each of its primaries is woken.
    idle, request_us = (report.figures[f"cluster_redis_{e}"].median for e in ("idle", "request"))
    load = num_shards * (idle / 100 / sizes["cluster"] + _BUSY_REQUESTS_PER_S * request_us / 1e6)
    primaries = math.ceil(load / _PLANNED_LOAD)
    report.figures["primaries_for_a_busy_fleet"] = Figure.of([primaries], "at half load")
    report.ratios["limit_vs_route"] = _ROUTE_LIMIT_MS / report.figures["quarter_route_cpu"].median
    return report


class _Trial:
    def __init__(
        self, servers: Lone | Clustered, fleet: Apart, cluster: Cluster, num_shards: int
    ) -> None:
        self._servers, self._fleet, self._cluster = servers, fleet, cluster
        self._num_shards, self._chance = num_shards, random.Random(0)
        self._route_ms: list[float] = []
        self._route_cpu_ms: list[float] = []

    def measure(self, rate: float, seconds: float) -> dict[str, Figure]:
        self._route()
        idle = self._cpu_during(lambda: time.sleep(seconds)) / seconds
        self._route_ms, self._route_cpu_ms = [], []
        began_at = time.monotonic()
        self._fleet.call("start_traffic", rate)
        loaded = self._cpu_during(lambda: self._route_at(rate, seconds))
        loaded /= time.monotonic() - began_at
        self._fleet.call("stop_traffic")
        after, elapsed = self._fleet.call("counters"), time.monotonic() - began_at
        if after["hits"] < after["requests"] or after.get("index_rebuilds"):
            raise BenchmarkError(f"the fleet missed, or lost its entries: {after}")
        # Only now, since the shards' heartbeats all come at once after a hush.
        self._fleet.call("hush", _BUSY_SHARDS)
        request_s = self._request_cost(seconds)
        membership_s = self._cpu_during(self._read_membership)
        self._fleet.call("hush", self._num_shards)
        memory = sum(each.client.info("memory")["used_memory"] for each in self._servers.primaries)
        began_at = time.monotonic()
        republish_s = self._cpu_during(self._republish)
        single = {
            "redis_idle": (100 * idle, "% of a core"),
            "redis_at_rate": (100 * loaded, "% of a core"),
            "rate_reached": (after["requests"] / elapsed, "a second"),
            "redis_request": (1e6 * request_s, "us"),
            "redis_memory": (memory / 2**20, "MiB"),
            "whole_membership": (1e3 * membership_s, "ms of Redis"),
            "republish": (time.monotonic() - began_at, "s"),
            "republish_in_redis": (republish_s, "s of Redis"),
        }
        return {name: Figure.of([value], unit) for name, (value, unit) in single.items()} | {
            "route": Figure.of(self._route_ms, "ms"),
            "route_cpu": Figure.of(self._route_cpu_ms, "ms"),
        }

    def _request_cost(self, seconds: float) -> float:
        """With a few shards as busy as all would be, since a busy one seldom reads a crowd anew."""
        count = _BATCH * max(round(seconds * _BATCHES_PER_S), 1)

        def serve() -> None:
            for _ in range(count // _BATCH):
                self._fleet.call("serve", _BATCH, _BUSY_SHARDS)
                for _ in range(_BATCH):
                    self._cluster.lookup(self._request(REQUEST_BLOCKS)[1])

        return self._cpu_during(serve) / count

    def _read_membership(self) -> None:
        with contextlib.closing(open_index(self._servers.url, NAME, 60)) as index:
            Directory(index, time.monotonic).current()

    def _republish(self) -> None:
        num_keys = self._num_keys()
        for each in self._servers.primaries:
            each.client.flushall(asynchronous=True)
        self._fleet.call("await_rebuilds", self._num_shards)
        if self._num_keys() != num_keys:
            raise BenchmarkError(f"Redis had {num_keys} keys, and now has {self._num_keys()}")

    def _num_keys(self) -> int:
        return sum(each.client.dbsize() for each in self._servers.primaries)

    def _cpu_during(self, work: Callable[[], object]) -> float:
        cpu_s = cpu_seconds(self._servers.primaries)
        work()
        return cpu_seconds(self._servers.primaries) - cpu_s

    def _route_at(self, rate: float, seconds: float) -> None:
        began_at = time.monotonic()
        for number in range(max(round(rate * seconds), 1)):
            time.sleep(max(began_at + number / rate - time.monotonic(), 0))
            self._route()

    def _route(self) -> None:
        holder, request = self._request(_ROUTED_BLOCKS)
        began_at, cpu_s = time.perf_counter(), time.thread_time()
        routes = self._cluster.route(request)
        self._route_cpu_ms.append(1e3 * (time.thread_time() - cpu_s))
        self._route_ms.append(1e3 * (time.perf_counter() - began_at))
        local = {each.worker: each.local_tokens for each in routes}
        if len(local) != self._num_shards or local[holder] != _ROUTED_BLOCKS * BLOCK_SIZE:
            raise BenchmarkError(f"a route did not find the conversation: {routes[:1]}")

    def _request(self, num_blocks: int) -> tuple[str, Request]:
        """Returns one that goes on from some worker's conversation, and that worker's name."""
        shard = self._chance.randrange(self._num_shards)
        rest = [1] * ((num_blocks - _ROUTED_BLOCKS) * BLOCK_SIZE + 1)
        return f"worker-{shard}", Request(conversation(shard, _ROUTED_BLOCKS) + rest)


def command(
    shards: Annotated[int, typer.Option(min=2, max=1024)] = 1024,
    blocks: Annotated[int, typer.Option(min=1, help="In all shards together.")] = 10_000_000,
    rate: Annotated[float, typer.Option(min=1, help="Requests a second.")] = 40,
    seconds: Annotated[float, typer.Option(min=0.1, help="For each measurement.")] = 5,
    as_json: Json = False,
) -> None:
    """Redis's load, route times and republishing for a large fleet, and for smaller ones."""
    run(shards, blocks, rate, seconds).show(as_json)
