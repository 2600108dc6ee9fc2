"""What each use of the index costs the Redis server by its own clock, beside an entry a block."""

import random
from collections.abc import Callable
from functools import partial

from benchmarks.filled_index import FilledIndex, random_hashes
from benchmarks.per_block_index import PerBlockIndex
from benchmarks.race import BenchmarkError, Contender, Figure, race
from benchmarks.redis_servers import Server, cpu_seconds
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, VOCAB_SIZE
from kvcluster import Cluster, Request

_REQUEST_BLOCKS = 512
_CACHED_BLOCKS = 250
_SYSTEM_BLOCKS = 96
"""It ends in the middle of a run, so that an average number of blocks is listed singly."""
_REPEATS = 8
_USES = {"lookup": 1, "survey": 2, "publish": 1, "evict": 1}
"""A scheduler's lookup, the shard's confirmation and its load, and then the request's blocks
entering a full pool."""

Work = tuple[Callable[[int], object], Callable[[], bool]]
"""It is done for each of the requests, by number, and then checked."""


def measure_costs(
    report: Report,
    server: Server,
    indexes: tuple[FilledIndex, PerBlockIndex],
    cluster: Cluster,
    rounds: int,
) -> None:
    """For requests of 8k tokens, of which about half are cached on another shard. They share
    nothing with each other, or else a system prompt."""
    ours, per_block = indexes
    work: dict[str, Work] = {
        "redis_heartbeat": (ours.heartbeat, lambda: True),
        "redis_membership": (lambda _: ours.directory.current(), lambda: True),
    }
    cases = {"": 0, "_system_prompt": _SYSTEM_BLOCKS}
    for suffix, num_shared in cases.items():
        requests = [_request(number, num_shared) for number in range(_REPEATS)]
        chains = list(map(ours.hashes, requests))
        for name, index, look_up in (
            ("redis", ours, partial(_cached_blocks, cluster, requests)),
            ("per_block", per_block, lambda n, chains=chains: per_block.look_up(chains[n])),
        ):
            uses = _uses(index, chains, num_shared, look_up)
            work |= {f"{name}_{use}{suffix}": each for use, each in uses.items()}
    contenders = {name: _costing(server, *each) for name, each in work.items()}
    for name, seconds in race(contenders, rounds).items():
        report.figures[name] = Figure.of([1e6 * each for each in seconds], "us")
    for suffix in cases:
        theirs_us, our_us = (
            sum(n * report.figures[f"{name}_{use}{suffix}"].median for use, n in _USES.items())
            for name in ("per_block", "redis")
        )
        if our_us <= 0:
            raise BenchmarkError("Redis did not report its CPU time")
        report.ratios[f"index_vs_per_block{suffix}"] = theirs_us / our_us
        report.figures[f"requests_per_redis_core{suffix}"] = Figure.of([1e6 / our_us], "a second")


def _uses(
    index: FilledIndex | PerBlockIndex,
    chains: list[list[bytes]],
    num_shared: int,
    look_up: Callable[[int], int],
) -> dict[str, Work]:
    chance, shared = random.Random(f"new {num_shared}"), chains[0][:num_shared]
    for chain in chains:
        index.publish(0, chain[:_CACHED_BLOCKS])
    resident, *fresh = (
        shared + random_hashes(chance, _REQUEST_BLOCKS) for _ in range(1 + _REPEATS)
    )
    index.publish(1, resident)

    def num_listed() -> int:
        return index.survey(fresh[0], num_shared)

    return {
        "lookup": (look_up, lambda: look_up(1) == _CACHED_BLOCKS),
        "survey": (
            lambda n: index.survey(chains[n], num_shared),
            lambda: index.survey(chains[1]) == _CACHED_BLOCKS,
        ),
        "publish": (
            lambda n: index.publish(1, fresh[n], num_shared),
            lambda: num_listed() == _REQUEST_BLOCKS,
        ),
        "evict": (
            lambda n: index.publish(1, fresh[n], num_shared, is_stored=False),
            lambda: not num_listed(),
        ),
    }


def _request(number: int, num_shared: int) -> Request:
    shared = [num_shared] * (num_shared * BLOCK_SIZE)
    count = _REQUEST_BLOCKS * BLOCK_SIZE + 1 - len(shared)
    return Request(shared + random.Random(1000 + number).choices(range(VOCAB_SIZE), k=count))


def _cached_blocks(cluster: Cluster, requests: list[Request], number: int) -> int:
    return cluster.lookup(requests[number]).tokens // BLOCK_SIZE


def _costing(server: Server, work: Callable[[int], object], check: Callable[[], bool]) -> Contender:
    """Reading the clock costs Redis some time too, which is taken off."""
    clock: list[float] = []

    def prepare() -> None:
        clock[:] = cpu_seconds([server]), cpu_seconds([server])

    return Contender(
        lambda: [work(number) for number in range(_REPEATS)],
        prepare,
        check,
        own_seconds=lambda: (cpu_seconds([server]) - 2 * clock[1] + clock[0]) / _REPEATS,
    )
