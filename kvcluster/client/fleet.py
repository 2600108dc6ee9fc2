"""What routing needs to know of the live workers, worked out once for each state of the registry.

All of it is safe from many threads: at worst, two of them work out the same thing.
"""

from collections.abc import Collection
from itertools import zip_longest
from statistics import geometric_mean
from typing import NamedTuple, Self

import numpy as np

from kvcluster.client.selection import Selection
from kvcluster.index.interface import disk_of
from kvcluster.index.members import Members, WorkerRecord
from kvcluster.protocol.records import RankRecord
from kvcluster.routing.cost import Floats, Integers
from kvcluster.routing.pull_cost import Puller, Pullers
from kvcluster.routing.speeds import Speeds, levelled
from kvcluster.store.profiles import Profile

_MAX_LINEUPS = 64


class Cohort:
    """The workers of one profile. Each of its lists and arrays has a row for each of them."""

    def __init__(self, members: Members, workers: list[WorkerRecord]) -> None:
        self.profile = profile = workers[0].profile
        self.workers = workers
        self.shards = [[at for at, _ in each.ranks] for each in workers]
        pulls = [members.shards[each[0]].pull for each in self.shards]
        self.never_pulls = np.array([pull == "never" for pull in pulls])
        self.weighs_pulls = np.array(
            [
                pull == "auto" and bool(members.prefill_speed(each.name))
                for pull, each in zip(pulls, workers, strict=True)
            ]
        )
        sizes = profile.page_bytes
        growing = {tag: sizes[tag] for tag, tail in profile.slices if tail is None}
        block_bytes = [
            sum(growing.get(tag, 0) for tag in w.ranks[0][1].slice_tags) for w in workers
        ]
        self.bytes_per_token = np.array(block_bytes) / profile.namespace.block_size
        self.cache_tags = [max(rank.cache_tag for _, rank in each.ranks) for each in workers]
        """Empty for an engine whose own cache is not listed."""
        self._members = members
        self._pullers: dict[Profile, Pullers] = {}

    def pullers(self, source: Profile) -> Pullers:
        """Returns its ranks as readers of the pages of `source`, which may be another slicing."""
        if (pullers := self._pullers.get(source)) is None:
            is_own, shards = source == self.profile, self._members.shards

            def loaded_by(rank: RankRecord) -> Collection[bytes]:
                if is_own:
                    return rank.slice_tags
                return [each.tag for each in source.sources_of(rank.profile, rank.slice_tags)]

            ranks = [
                [
                    Puller(loaded_by(rank), shards[at].link_speeds, disk_of(at))
                    for at, rank in w.ranks
                ]
                for w in self.workers
            ]
            self._pullers[source] = pullers = Pullers(ranks, self.shards, self._members.link_names)
        return pullers


class Part(NamedTuple):
    """The workers that a lineup takes from one cohort."""

    cohort: Cohort
    rows: Integers
    """In the cohort."""
    places: Integers
    """In the lineup."""
    shards: list[tuple[bytes | None, ...]]
    """For each rank's number, the shard that each of them has there, if it has so many ranks."""
    cache_tags: list[bytes]

    @classmethod
    def of(cls, cohort: Cohort, places: dict[int, int]) -> Self:
        """`places` are by row."""
        shards = list(zip_longest(*(cohort.shards[row] for row in places)))
        tags = [cohort.cache_tags[row] for row in places]
        return cls(cohort, np.array(list(places)), np.array(list(places.values())), shards, tags)


class Lineup(NamedTuple):
    """The workers that one call chooses among, in the registry's order."""

    names: list[str]
    prefill_tokens_per_s: Floats
    parts: list[Part]

    @property
    def profiles(self) -> list[Profile]:
        return [part.cohort.profile for part in self.parts]


class Fleet:
    def __init__(self, members: Members) -> None:
        self._ready = [w for w in members.workers.values() if not w.ranks[0][1].is_starting]
        shards, by_profile = members.shards, dict[Profile, list[WorkerRecord]]()
        for worker in self._ready:
            by_profile.setdefault(worker.profile, []).append(worker)
        self._rows = {
            worker.name: (cohort, row)
            for cohort in (Cohort(members, workers) for workers in by_profile.values())
            for row, worker in enumerate(cohort.workers)
        }
        self._draining = {w.name for w in self._ready for at, _ in w.ranks if shards[at].draining}
        self._speeds = {each.name: members.prefill_speed(each.name) for each in self._ready}
        self._lineups: dict[object, Lineup] = {}

    def lineup(self, names: frozenset[str] | None, selection: Selection) -> Lineup:
        """A worker that is still starting is left out. Those on a draining shard count only if
        there is no other."""
        key = names, selection.model, selection.weights, frozenset((selection.labels or {}).items())
        if (lineup := self._lineups.get(key)) is None:
            asked = [
                each.name
                for each in self._ready
                if (names is None or each.name in names)
                and selection.matches(each.profile, each.labels)
            ]
            if len(self._lineups) >= _MAX_LINEUPS:
                self._lineups.clear()
            staying = [name for name in asked if name not in self._draining]
            self._lineups[key] = lineup = self._line_up(staying or asked)
        return lineup

    def _line_up(self, names: list[str]) -> Lineup:
        """A worker that has not been timed is taken to be like those that have."""
        known = levelled({name: speed for name in names if (speed := self._speeds[name])})
        usual = geometric_mean(known.values()) if known else Speeds().prefill_tokens_per_s
        taken: dict[Cohort, dict[int, int]] = {}
        for place, name in enumerate(names):
            cohort, row = self._rows[name]
            taken.setdefault(cohort, {})[row] = place
        return Lineup(
            names,
            np.array([known.get(name, usual) for name in names]),
            [Part.of(cohort, places) for cohort, places in taken.items()],
        )
