"""Reads an index through a cached registry, so that a probe is one round trip."""

from collections.abc import Callable
from dataclasses import dataclass

from kvcluster.index.interface import Entry, Index, Registry, disk_of
from kvcluster.keys.namespace import Namespace
from kvcluster.protocol.records import RankRecord, ShardRecord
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
    """The live shards at one moment, and the workers that have all their ranks on them."""

    def __init__(self, epoch: bytes, shards: list[ShardRecord], valid_until: float) -> None:
        self.epoch = epoch
        self.valid_until = valid_until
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


class Directory:
    """Safe from many threads. Its methods raise `UnavailableError` when the index does."""

    def __init__(self, index: Index, clock: Callable[[], float]) -> None:
        self._index = index
        self._clock = clock
        self._members = self._populated = Members(b"", [], float("-inf"))

    def members(self) -> Members:
        """Never lists a lapsed shard. It may lack a change made since the last probe."""
        members = self._members
        return members if self._clock() < members.valid_until else self.refresh()

    def last_known(self) -> Members:
        """Without asking the index, so its shards may have gone."""
        return self._members

    def last_populated(self) -> Members:
        """`last_known`, passing over an index that has just been emptied."""
        return self._populated

    def adopt(self, registry: Registry) -> None:
        """Takes a registry that was read elsewhere as `last_populated`."""
        self._populated = Members(registry.epoch, registry.shards, float("-inf"))

    def refresh(self) -> Members:
        asked_at = self._clock()
        registry = self._index.registry()
        self._members = members = Members(
            registry.epoch, registry.shards, asked_at + registry.valid_s
        )
        if members.shards:
            self._populated = members
        return members

    def probe(self, block_hashes: list[bytes]) -> tuple[Members, list[tuple[Entry, ...]]]:
        """The current members, and each block's entries from among them."""
        probe = self._index.probe(block_hashes)
        members = self.members() if probe.epoch == self._members.epoch else self.refresh()
        live = {
            entries: tuple(entry for entry in entries if entry.incarnation in members.shards)
            for entries in set(probe.entries)
        }
        return members, [live[entries] for entries in probe.entries]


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
