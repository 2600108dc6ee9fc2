"""What each use of the index costs the Redis server, by its own clock, and what that carries."""

import random
from collections.abc import Callable
from typing import Any

import kvcluster
from benchmarks.filled_index import FilledIndex
from benchmarks.race import BenchmarkError, Contender, Figure, race
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, VOCAB_SIZE
from kvcluster import Request

_REQUEST_BLOCKS = 512
_CACHED_BLOCKS = 250
_REPEATS = 8


def measure_costs(report: Report, filled: FilledIndex, url: str, rounds: int) -> None:
    """For requests of 8k tokens, of which about half are cached on another shard."""
    client: Any = filled.server.client
    tokens = random.Random(0).choices(range(VOCAB_SIZE), k=_REQUEST_BLOCKS * BLOCK_SIZE + 1)
    requests = [Request(tokens, salt=str(number)) for number in range(_REPEATS)]
    chains = [filled.hashes(request) for request in requests]
    for chain in chains:
        filled.publish(0, added=chain[:_CACHED_BLOCKS])
    fresh = [filled.random_hashes(_REQUEST_BLOCKS) for _ in range(_REPEATS)]

    def cpu_seconds() -> float:
        info = client.info("cpu")
        return float(info["used_cpu_sys"] + info["used_cpu_user"])

    def costing(work: Callable[[int], object], is_correct: Callable[[], bool]) -> Contender:
        began: list[float] = []
        return Contender(
            lambda: [work(number) for number in range(_REPEATS)],
            lambda: began.append(cpu_seconds()),
            is_correct,
            own_seconds=lambda: (cpu_seconds() - began.pop()) / _REPEATS,
        )

    def num_listed(hashes: list[bytes]) -> int:
        return sum(map(bool, filled.index.probe(hashes).entries))

    with kvcluster.connect(filled.name, redis_url=url) as cluster:
        contenders = {
            "lookup": costing(
                lambda n: cluster.lookup(requests[n]),
                lambda: cluster.lookup(requests[0]).tokens == _CACHED_BLOCKS * BLOCK_SIZE,
            ),
            "survey": costing(
                lambda n: filled.index.probe(chains[n]),
                lambda: num_listed(chains[0]) == _CACHED_BLOCKS,
            ),
            "publish": costing(
                lambda n: filled.publish(1, added=fresh[n]),
                lambda: num_listed(fresh[0]) == _REQUEST_BLOCKS,
            ),
            "evict": costing(
                lambda n: filled.publish(1, removed=fresh[n]), lambda: not num_listed(fresh[0])
            ),
            "heartbeat": costing(filled.heartbeat, _always),
            "registry": costing(lambda _: filled.index.registry(), _always),
        }
        for name, seconds in race(contenders, rounds).items():
            report.figures[f"redis_{name}"] = Figure.of([1e6 * each for each in seconds], "us")
    # A scheduler's lookup, the shard's confirmation and its load, and then the request's blocks
    # entering a full pool.
    uses = {"lookup": 1, "survey": 2, "publish": 1, "evict": 1}
    request_us = sum(count * report.figures[f"redis_{use}"].median for use, count in uses.items())
    if request_us <= 0:
        raise BenchmarkError("Redis did not report its CPU time")
    report.figures["requests_per_redis_core"] = Figure.of([1e6 / request_us], "a second")


def _always() -> bool:
    return True
