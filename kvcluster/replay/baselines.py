"""What a replay is compared with: caches under classic policies, and memory without limit."""

from collections.abc import Callable, Container, Sequence

from kvcluster.replay.caches import Cache, Lru
from kvcluster.replay.outcome import Outcome
from kvcluster.replay.setup import Setup
from kvcluster.replay.trace import Trace
from kvcluster.routing.cost import Candidate
from kvcluster.routing.router import Router


def private_lru(trace: Trace, setup: Setup) -> Outcome:
    """Each worker has its own cache, as engines do alone. The router, if any, knows them all.

    A cache is as large as all the worker's tiers, and as fast as its pool.
    """
    size, now = trace.block_tokens, 0.0
    caches = [Lru(setup.total_tokens // size) for _ in range(setup.workers)]
    router, outcome = Router(lambda: now), Outcome.of(setup.workers)
    for number, arrival in enumerate(trace.arrivals):
        now, loadable = arrival.at_s, trace.loadable(arrival)
        worker = number % setup.workers
        if setup.routing != "round-robin":
            candidates = [
                Candidate(
                    name=str(n), pool_tokens=size * _hit(cache, loadable), speeds=setup.speeds
                )
                for n, cache in enumerate(caches)
            ]
            worker = int(router.route(arrival.num_tokens, candidates)[0].name)
        cache = caches[worker]
        outcome.count(worker, arrival.num_tokens, size * _hit(cache, loadable))
        for block in reversed(arrival.blocks):
            cache.use(block)
    return outcome


def pooled(trace: Trace, setup: Setup, policy: Callable[[int], Cache] = Lru) -> float:
    """The hit rate of one cache as large as all the workers' tiers."""
    cache, num_hits = policy(setup.workers * (setup.total_tokens // trace.block_tokens)), 0
    for arrival in trace.arrivals:
        num_hits += _hit(cache, trace.loadable(arrival))
        for block in reversed(arrival.blocks):  # so that a tail is evicted before its prefix
            cache.use(block)
    return num_hits * trace.block_tokens / trace.num_tokens


def ceiling(trace: Trace) -> float:
    """The hit rate if nothing were ever evicted."""
    return pooled(trace, Setup(workers=1, capacity_tokens=trace.num_tokens))


def _hit(cache: Container[int], blocks: Sequence[int]) -> int:
    return next((at for at, block in enumerate(blocks) if block not in cache), len(blocks))
