"""How long a worker would take to pull what it lacks of a hit.

The router and a shard's choice between pulling and computing both go by this estimate.
`pull_cost` works it out for one worker, and `Pullers` for many at once.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster.routing.cost import Floats, Integers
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


class _Source(NamedTuple):
    """Some holders, as each worker sees them."""

    is_needed: NDArray[np.bool_]
    """None of them is its own memory."""
    speeds: Floats


class Pullers:
    """Many workers' ranks, in arrays with a row for each worker and a column for each rank."""

    def __init__(
        self,
        workers: Sequence[Sequence[Puller]],
        shards: Sequence[Sequence[bytes]],
        links: Mapping[bytes, str],
    ) -> None:
        """`shards` has, for each rank, the holder that is its shard's memory."""
        width = max(map(len, workers))
        self._shape = len(workers), width
        # Repeating a rank does not change which is the slowest.
        self._ranks = [ranks[n % len(ranks)] for ranks in workers for n in range(width)]
        self._links = links
        self._shards = [each[n % len(each)] for each in shards for n in range(width)]
        self._ranks_by_disk: dict[bytes, list[int]] = {}
        for number, rank in enumerate(self._ranks):
            self._ranks_by_disk.setdefault(rank.own_disk, []).append(number)
        self._disks = frozenset(self._ranks_by_disk)
        self._speeds: dict[str, Floats] = {}
        self._loads: dict[bytes, Integers] = {}
        # The large sets of holders are those of popular prefixes, and so come again and again.
        self._source = lru_cache(maxsize=64)(self._read_from)

    def costs(self, pages: Iterable[Missing]) -> tuple[Floats, Integers]:
        """Returns each worker's `pull_cost` for those of the pages that its own shards lack."""
        by_holders: dict[frozenset[bytes], Counter[bytes]] = {}
        for tag, size, holders in pages:
            by_holders.setdefault(holders, Counter())[tag] += size
        seconds, num_bytes = np.zeros(self._shape), np.zeros(self._shape, np.int64)
        for holders, sizes in by_holders.items():
            if source := self._source(holders):
                wanted = source.is_needed * sum(n * self._loaders_of(t) for t, n in sizes.items())
                seconds += (wanted > 0) * (_LEASE_S + wanted / source.speeds)
                num_bytes += wanted
        slowest = seconds.max(axis=1)
        return slowest, (num_bytes * (seconds == slowest[:, None])).max(axis=1)

    def _read_from(self, holders: frozenset[bytes]) -> _Source | None:
        """Returns None if every worker has such pages itself."""
        is_held = np.fromiter(map(holders.__contains__, self._shards), bool).reshape(self._shape)
        is_needed = is_held.sum(axis=1, keepdims=True) == 0
        if not is_needed.any():
            return None
        return _Source(is_needed, self._fastest(holders).reshape(self._shape))

    def _fastest(self, holders: frozenset[bytes]) -> Floats:
        """Returns the speed at which each rank reads from the best of these holders."""
        disks = holders & self._disks
        names = set(map(self._links.get, holders - disks, repeat(""))) if holders else {""}
        choices = [self._speeds_of(name) for name in names]
        # A rank reads its own disk directly, and over the link only the node's other disks.
        by_link: dict[str, list[bytes]] = {}
        for disk in disks:
            by_link.setdefault(self._links.get(disk, ""), []).append(disk)
        for name, (disk, *others) in by_link.items():
            choices.append(self._speeds_of(name).copy())
            if not others:
                choices[-1][self._ranks_by_disk[disk]] = 0
        fastest: Floats = np.maximum.reduce(choices)
        if owners := [number for disk in disks for number in self._ranks_by_disk[disk]]:
            fastest[owners] = np.maximum(fastest, self._speeds_of(OWN_DISK))[owners]
        return fastest

    def _speeds_of(self, link: str) -> Floats:
        if link not in self._speeds:
            assumed = assumed_speed(link)
            speeds = [rank.link_speeds.get(link) or assumed for rank in self._ranks]
            self._speeds[link] = np.array(speeds, float)
        return self._speeds[link]

    def _loaders_of(self, tag: bytes) -> Integers:
        """Returns 1 for each rank that loads the slice, and 0 for the others."""
        if tag not in self._loads:
            loads = [tag in rank.slice_tags for rank in self._ranks]
            self._loads[tag] = np.array(loads, np.int64).reshape(self._shape)
        return self._loads[tag]
