"""The live shards at one moment, and the workers on them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvcluster.index.entries import writer_of
from kvcluster.index.interface import Changes, disk_of
from kvcluster.keys.namespace import Namespace
from kvcluster.protocol.records import RankRecord, ShardRecord, ShardStats
from kvcluster.routing.speeds import disk_link
from kvcluster.store.profiles import Profile


@dataclass(frozen=True)
class WorkerRecord:
    name: str
    endpoint: str | None
    labels: dict[str, str]
    adapters: dict[str, str]
    profile: Profile
    shards: tuple[str, ...]
    """By rank."""
    ranks: tuple[tuple[bytes, RankRecord], ...]
    """Each with its shard's incarnation."""


class Members:
    """It never changes. A worker counts once it has all its ranks on these shards."""

    def __init__(self, epoch: bytes, shards: list[ShardRecord]) -> None:
        self.epoch = epoch
        self.writers = frozenset(map(writer_of, shards))
        ordered = sorted(shards, key=lambda shard: (shard.placement.node, shard.placement.slot))
        self.shards = {shard.incarnation: shard for shard in ordered}
        self.link_names = {shard.incarnation: shard.link_name for shard in ordered}
        """By holder."""
        self.link_names |= {disk_of(s.incarnation): disk_link(s.link_name) for s in ordered}
        self.geometry = next((shard.geometry for shard in ordered if shard.geometry), None)
        self.workers = _workers(ordered)
        self.worker_profiles = list(dict.fromkeys(each.profile for each in self.workers.values()))
        self.stored_profiles = list(dict.fromkeys(p for shard in ordered for p in shard.stored))
        self.shares_across_tp = all(shard.shares_across_tp for shard in ordered)
        self._by_namespace: dict[Namespace, dict[Profile, None]] = {}
        for profile in (*(r.profile for s in ordered for r in s.ranks), *self.stored_profiles):
            self._by_namespace.setdefault(profile.namespace, {})[profile] = None

    def after(self, changes: Changes) -> "Members":
        """Shards keep the stats that they had."""
        if not (changes.gone or changes.is_whole or changes.epoch != self.epoch):
            return self
        shards = {} if changes.is_whole else {each.name: each for each in self.shards.values()}
        for record in changes.shards:
            known = self.shards.get(record.incarnation)
            shards[record.name] = replace(record, stats=known.stats) if known else record
        gone = set(changes.gone)
        return Members(changes.epoch, [each for name, each in shards.items() if name not in gone])

    def with_stats(self, stats: Mapping[bytes, ShardStats | None]) -> "Members":
        """`stats` are by incarnation."""
        members = copy.copy(self)
        members.shards = self.shards | {
            shard: replace(self.shards[shard], stats=each) for shard, each in stats.items()
        }
        return members

    def profiles_in(self, namespace: Namespace) -> list[Profile]:
        """Returns those of attached ranks and of stored pages."""
        return list(self._by_namespace.get(namespace, ()))

    def other_slicings(self, profile: Profile) -> list[Profile]:
        """Returns the profiles of other tensor-parallel sizes whose pages this one may load."""
        same = self.profiles_in(profile.namespace) if self.shares_across_tp else []
        return list(filter(profile.can_reslice, same))

    def prefill_speed(self, worker: str) -> float | None:
        """In tokens a second, from the first of its ranks that has been timed."""
        ranks = self.workers[worker].ranks if worker in self.workers else ()
        stats = (self.shards[shard].stats for shard, _ in ranks)
        speeds = (each.prefill_tokens_per_s.get(worker) for each in stats if each)
        return next(filter(None, speeds), None)


def _workers(shards: list[ShardRecord]) -> dict[str, WorkerRecord]:
    workers = {}
    places: dict[tuple[str, Profile, int], dict[int, tuple[ShardRecord, RankRecord]]] = {}
    for shard in shards:
        for rank in shard.ranks:
            found = places.setdefault((rank.worker, rank.profile, rank.num_ranks), {})
            found[rank.rank] = shard, rank
            if len(found) == rank.num_ranks:
                by_rank = [found[number] for number in sorted(found)]
                workers[rank.worker] = WorkerRecord(
                    rank.worker,
                    rank.endpoint,
                    rank.labels,
                    rank.adapters,
                    rank.profile,
                    tuple(its.name for its, _ in by_rank),
                    tuple((its.incarnation, each) for its, each in by_rank),
                )
    return workers
