"""Plays a trace on a running deployment, with real routing, real shards and real bytes."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvcluster.client.cluster import Cluster
from kvcluster.deploy.entry import connect
from kvcluster.errors import ConfigError, KVClusterError, TransferError
from kvcluster.keys.request import Request
from kvcluster.protocol.records import ShardRecord
from kvcluster.replay.outcome import Outcome
from kvcluster.replay.trace import Arrival, Trace

_DIGITS, _BASE = 4, 200  # a block's tokens spell its number, and are in any vocabulary
_CALL_S = 300.0


@dataclass(frozen=True, kw_only=True)
class Pace:
    speed: float
    """Seconds of the trace played in one."""
    block_tokens: int
    """How many tokens stand for one of the trace's blocks."""
    prefill_tokens_per_s: float
    """In the trace's own tokens and seconds."""


@dataclass(frozen=True)
class Played:
    outcome: Outcome
    max_lag_s: float
    """How far a request started behind its time, since each waits for the one before."""
    trace: Trace
    """With the times at which the requests really started."""


def play(
    cluster: Cluster,
    shards: list[ShardRecord],
    trace: Trace,
    routing: str,
    pace: Pace,
    advance: Callable[[], object],
) -> Played:
    """With one worker on each of `shards`. The caller has joined Ray."""
    if pace.block_tokens % shards[0].block_size or pace.block_tokens < _DIGITS:
        raise ConfigError(
            f"a trace's block is played as {pace.block_tokens} tokens, which must be at least "
            f"{_DIGITS} and a multiple of the deployment's block size, {shards[0].block_size}"
        )
    outcome, max_lag_s = Outcome.of(len(shards)), 0.0
    started = []
    shrink = pace.block_tokens / trace.block_tokens
    with _engines(cluster, shards, pace.prefill_tokens_per_s * shrink * pace.speed) as engines:
        names, began_at = list(engines), time.monotonic()
        for number, arrival in enumerate(trace.arrivals):
            lag_s = time.monotonic() - began_at - arrival.at_s / pace.speed
            max_lag_s = max(max_lag_s, lag_s)
            time.sleep(max(0, -lag_s))
            started.append(replace(arrival, at_s=time.monotonic() - began_at))
            tokens, stamps = _prompt(arrival, trace.block_tokens, pace.block_tokens)
            name = names[number % len(names)]
            if routing != "round-robin":
                routes = cluster.route(Request(tokens), candidates=names)
                name = routes[0].worker if routes else name
            loaded, is_right = _get(engines[name].serve.remote(name, tokens, stamps))
            if not is_right:
                raise TransferError(f"{name} loaded wrong bytes for request {number + 1}")
            outcome.count(names.index(name), arrival.num_tokens, round(loaded / shrink))
            advance()
    return Played(outcome, max_lag_s, replace(trace, arrivals=started))


class NodeEngines:
    """An actor with the workers of one Ray node, since a worker maps its shard's pool."""

    def attach(
        self, name: str, url: str, weights: str, places: dict[str, tuple[int, int]], speed: float
    ) -> None:
        self._cluster = connect(name, redis_url=url)
        self._workers = {
            worker: self._cluster.attach(worker, node=node, shard=slot, weights=weights)
            for worker, (node, slot) in places.items()
        }
        for worker in self._workers.values():
            worker.report_prefill(1000, 1000 / speed)

    def serve(self, worker: str, tokens: Any, stamps: Any) -> tuple[int, bool]:
        from kvcluster.engines.stand_in import serve  # here, so that the driver needs no torch

        return serve(self._workers[worker], Request(tokens), stamps)

    def close(self) -> None:
        self._cluster.close()


@contextlib.contextmanager
def _engines(cluster: Cluster, shards: list[ShardRecord], speed: float) -> Iterator[dict[str, Any]]:
    """Each worker's actor. Their weights version is new, so no real engine can hit their pages."""
    run = f"replay-{secrets.token_hex(4)}"
    weights = f"{run}-{secrets.token_hex(12)}"
    places = {f"{run}-{each.name}": each.placement for each in shards}
    actors = {
        node_id: ray.remote(NodeEngines)
        .options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
            if any(each.gpu for each in places.values())
            else None,
        )
        .remote()
        for node_id in {each.node_id for each in places.values()}
    }
    try:
        attached = []
        for node_id, actor in actors.items():
            own = {name: (p.node, p.slot) for name, p in places.items() if p.node_id == node_id}
            attached.append(
                actor.attach.remote(cluster.name, cluster.redis_url, weights, own, speed)
            )
        for each in attached:
            _get(each)
        yield {name: actors[place.node_id] for name, place in places.items()}
    finally:
        for actor in actors.values():
            ray.wait([actor.close.remote()], timeout=10)
            ray.kill(actor)
        with contextlib.suppress(KVClusterError):  # then its pages are evicted in time
            cluster.invalidate(weights=weights)


def _get(call: Any) -> Any:
    try:
        return ray.get(call, timeout=_CALL_S)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _prompt(
    arrival: Arrival, trace_block_tokens: int, block_tokens: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Its tokens, and for each one of its whole blocks a number that only that prefix has."""
    blocks, within = np.array(arrival.blocks, np.int64)[:, None], np.arange(block_tokens)
    tokens = np.zeros(-(-arrival.num_tokens * block_tokens // trace_block_tokens), np.int64)
    tokens[: blocks.size * block_tokens] = (blocks // _BASE ** (within % _DIGITS) % _BASE).ravel()
    tokens[blocks.size * block_tokens :] = _BASE  # no block has it, so the rest never hits
    return tokens, (blocks * block_tokens + within).ravel()
