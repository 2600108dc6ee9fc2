"""How long a worker would take to pull what it lacks of a hit.

The router and a shard's choice between pulling and computing both go by this one estimate.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from kvcluster.routing.speeds import OWN_DISK, assumed_speed

MIN_TIMED_BYTES = 1 << 20
"""A smaller pull shows mostly fixed costs, so it is neither timed nor ever declined."""
_LEASE_S = 0.002  # the Ray call that comes before each transfer, and is not timed with it


class Missing(NamedTuple):
    """Pages of one slice that none of the worker's shards has in memory."""

    slice_tag: bytes
    num_bytes: int
    holders: frozenset[bytes]


class Puller(NamedTuple):
    """One of the worker's ranks."""

    slice_tags: Container[bytes]
    link_speeds: Mapping[str, float]
    """What its shard has measured, in bytes a second by link."""
    own_disk: bytes = b""
    """The holder that is its shard's disk."""


class PullCost(NamedTuple):
    seconds: float
    num_bytes: int


def pull_cost(
    missing: Sequence[Missing], ranks: Iterable[Puller], links: Mapping[bytes, str]
) -> PullCost:
    """Returns the slowest rank's cost, since ranks pull side by side. Each takes its pages from
    their fastest holder. `links` names the link to each holder."""
    return max(_cost_for(rank, missing, links) for rank in ranks)


def _cost_for(rank: Puller, missing: Sequence[Missing], links: Mapping[bytes, str]) -> PullCost:
    by_holders: Counter[frozenset[bytes]] = Counter()
    for tag, num_bytes, holders in missing:
        if tag in rank.slice_tags:
            by_holders[holders] += num_bytes
    seconds = 0.0
    for holders, num_bytes in by_holders.items():
        names = [OWN_DISK if each == rank.own_disk else links.get(each, "") for each in holders]
        speed = max(rank.link_speeds.get(name) or assumed_speed(name) for name in names or [""])
        seconds += _LEASE_S + num_bytes / speed
    return PullCost(seconds, by_holders.total())
