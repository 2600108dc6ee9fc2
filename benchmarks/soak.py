"""Engines check every byte that they load, while shards, clients and Redis fail under them."""

import json
import logging
import random
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import asdict
from statistics import median
from typing import Annotated, Any

import psutil
import typer

import kvcluster
from benchmarks.report import this_machine
from benchmarks.soak_clients import Client, Job, Tally
from benchmarks.soak_faults import (
    RECOVERY_LIMIT_S,
    Faults,
    Health,
    listening_on,
    shard_records,
    wait_until,
)
from benchmarks.soak_gauges import Gauges, index_entries
from benchmarks.soak_prompts import MAX_BLOCKS, PAGE_BYTES, soak_model
from kvcluster import Cluster, KVClusterError
from kvcluster.cli.main import Json
from kvcluster.config.files import load_config
from kvcluster.deploy.local import find_redis_server

POOL_PAGES, HOST_PAGES = 256, 512
CONFIG = load_config(
    {
        "pool": {
            "size": POOL_PAGES * PAGE_BYTES,
            "host_size": HOST_PAGES * PAGE_BYTES,
            "device": "cpu",
        },
        "placement": {"shards_per_node": 2},
        # Short enough for a paused client to outlast. The rest are the defaults.
        "timeouts": {"pull_s": 3, "lease_s": 4},
    }
)
CLIENT_PLACES = ((0, 0), (0, 1), (1, 0))  # the fourth shard is spare capacity
NUM_CONVERSATIONS = 4 * 4 * (POOL_PAGES + HOST_PAGES) // MAX_BLOCKS  # four times what fits
_CALM_S = 2
_MUST_BE_ZERO = ("wrong_bytes", "overdue_calls", "leaked_leases", "stale_entries", "errors")


class Soak:
    def __init__(self, cluster: Cluster, seed: int, stack: ExitStack) -> None:
        rng = random.Random(seed)
        self._cluster = cluster
        self._clients = []
        for node, shard in CLIENT_PLACES:
            job = Job(
                name=f"client-{node}-{shard}",
                redis_url=cluster.redis_url,
                node=node,
                shard=shard,
                num_conversations=NUM_CONVERSATIONS,
                timeouts=CONFIG.timeouts,
            )
            self._clients.append(client := Client(job, rng.getrandbits(32)))
            stack.callback(client.kill)
        self._health = Health(cluster)
        self._faults = Faults(cluster, self._clients, CONFIG.timeouts, rng)
        spared = {
            "shard": listening_on(shard_records(cluster)[0].socket),
            "client": psutil.Process(self._clients[0].process.pid),
        }
        self._gauges = Gauges(cluster.redis_url, spared)
        self._recoveries: dict[str, list[float]] = defaultdict(list)
        self._shard_counters: dict[str, dict[str, int]] = {}
        self._failures: list[str] = []

    def run(self, seconds: float, corrupt: bool) -> None:
        """One fault at a time, each once the last is over."""
        if not wait_until(lambda: all(c.has_hit_since(0) for c in self._clients), RECOVERY_LIMIT_S):
            raise KVClusterError("the soak's clients got no hit even before any fault")
        deadline = time.monotonic() + seconds
        for kind in self._faults.deal():
            if corrupt:
                self._faults.corrupt()
            for _ in range(_CALM_S):
                time.sleep(1)
                self._gauges.sample()
            wait_until(self._read_shards, 1)
            if time.monotonic() > deadline or not self._strike(kind):
                return

    def settle(self) -> dict[str, int]:
        """What remains once the clients are idle and every lease has had time to lapse."""
        timeouts = CONFIG.timeouts
        for client in self._clients:
            client.quieten()
        wait_until(lambda: not any(c.is_in_a_call() for c in self._clients), RECOVERY_LIMIT_S)
        time.sleep(2 * timeouts.heartbeat_s)  # the status is a heartbeat old
        left = {"leaked_leases": 0, "stale_entries": 0}

        def nothing_is_left() -> bool:
            tiers = [tier for shard in self._read_shards() for tier in (shard, shard["host"])]
            left["leaked_leases"] = sum(tier["leases"] for tier in tiers)
            num_pages = sum(tier["pages"] for tier in tiers)
            left["stale_entries"] = abs(index_entries(self._gauges.redis) - num_pages)
            return len(tiers) == 8 and not any(left.values())

        if not wait_until(nothing_is_left, timeouts.lease_s + timeouts.lapse_s):
            self._failures.append("the cluster did not come to rest")
        return left

    def report(self, left: dict[str, int]) -> dict[str, Any]:
        """Call it once the clients have ended."""
        tallies = [tally for client in self._clients for tally in client.tallies]
        counts = {name: sum(getattr(each, name) for each in tallies) for name in Tally.COUNTS}
        counts["wrong_bytes"] += self._health.wrong_bytes
        counts |= left
        trends, recoveries = self._gauges.trends(), sorted(self._recoveries.items())
        failures = [
            *(f"{name} is {counts[name]}" for name in _MUST_BE_ZERO if counts[name]),
            *(f"{name} grew" for name, each in trends.items() if each.flat is False),
            *self._failures,
        ]
        return counts | {
            "faults": sum(len(times) for _, times in recoveries),
            "recovery_s": max((max(times) for _, times in recoveries), default=0.0),
            "by_fault": {
                kind: {"count": len(times), "median_s": median(times), "max_s": max(times)}
                for kind, times in recoveries
            },
            "flat": None
            if None in (flat := {each.flat for each in trends.values()})
            else all(flat),
            "resources": {name: asdict(each) for name, each in trends.items()},
            "shard_counters": dict(sum(map(Counter, self._shard_counters.values()), Counter())),
            "failures": failures,
        }

    def _strike(self, kind: str) -> bool:
        """Recovery counts from the kill or the freeze, or from the end of a pause."""
        is_over = getattr(self._faults, kind)() or (lambda: True)
        began_at = time.monotonic()
        recovered = wait_until(lambda: is_over() and self._health.is_whole(), RECOVERY_LIMIT_S)
        self._recoveries[kind].append(round(time.monotonic() - began_at, 2))
        if not recovered:
            self._failures.append(f"no recovery from {kind} in {RECOVERY_LIMIT_S:g} s")
        return recovered

    def _read_shards(self) -> list[dict[str, Any]]:
        shards: list[dict[str, Any]] = self._cluster.status()["shards"]
        self._shard_counters |= {shard["incarnation"]: shard["counters"] for shard in shards}
        return shards


def run(seconds: float, seed: int, corrupt: bool) -> dict[str, Any]:
    if not find_redis_server():
        raise KVClusterError("the soak needs redis-server or valkey-server; run `make setup`")
    with kvcluster.local(soak_model(), nodes=2, config=CONFIG) as cluster, ExitStack() as stack:
        soak = Soak(cluster, seed, stack)
        soak.run(seconds, corrupt)
        left = soak.settle()
    settings = {"seconds": seconds, "seed": seed, "corrupt": corrupt}
    return soak.report(left) | {"ratios": {}, "settings": settings, "hardware": this_machine()}


def _show(report: dict[str, Any], indent: str = "") -> None:
    for name, value in report.items():
        if isinstance(value, dict) and value and not indent:
            print(f"{name}:")
            _show(value, "  ")
        elif isinstance(value, dict) and value:
            print(f"{indent}{name}: {', '.join(f'{key} {each}' for key, each in value.items())}")
        elif value not in ({}, []):
            print(f"{indent}{name}: {value}")


def command(
    seconds: Annotated[int, typer.Option(metavar="N", min=1, help="How long faults go on.")] = 600,
    seed: Annotated[int, typer.Option(metavar="S", help="Picks the faults and prompts.")] = 0,
    corrupt: Annotated[
        bool, typer.Option("--corrupt", help="Damage stored pages, which must fail the soak.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check every loaded byte on a local cluster, while its processes are killed and frozen."""
    logging.getLogger("kvcluster").setLevel(logging.ERROR)  # outages are the point here
    report = run(seconds, seed, corrupt)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if report["failures"]:
        raise KVClusterError(f"the soak failed: {'; '.join(report['failures'])}")
