"""Pull or recompute: the choice for one load."""

import contextlib
import threading
import time
from dataclasses import dataclass

import numpy as np

from kvcluster.config.schema import Config
from kvcluster.errors import DeviceStuckError, KVClusterError, PoolError, TransferError
from kvcluster.index.directory import Directory
from kvcluster.index.interface import disk_of
from kvcluster.index.members import Members
from kvcluster.memory.medium import Slots
from kvcluster.protocol.records import RankRecord, ShardRecord
from kvcluster.routing.pull_cost import MIN_TIMED_BYTES, Missing, PullCost, Puller, pull_cost
from kvcluster.routing.speeds import Speeds, should_pull
from kvcluster.shard.contents import Contents
from kvcluster.shard.mover import grouped
from kvcluster.shard.remote_read import RemoteRead, Remotes
from kvcluster.shard.search import Search
from kvcluster.store.load_plan import PageNumbers

_PROBE_BYTES = 32 << 20
_Ranks = tuple[tuple[bytes, RankRecord], ...]
_ByHolders = dict[frozenset[bytes], PageNumbers]


@dataclass
class _Agreement:
    pulls: bool
    num_unheard: int
    expires_at: float


class Agreements:
    """Rank 0's shard keeps a worker's first choice for a prompt, and every rank follows it.

    The ranks take the shortest of their hits, so one that pulled alone would have waited in vain.
    """

    def __init__(self, keep_s: float) -> None:
        self._keep_s = keep_s
        self._lock = threading.Lock()
        self._open: dict[tuple[str, bytes], _Agreement] = {}

    def agree_to_pull(self, worker: str, num_ranks: int, prompt: bytes, pulls: bool) -> bool:
        now = time.monotonic()
        with self._lock:
            self._open = {
                k: v for k, v in self._open.items() if v.expires_at > now and v.num_unheard
            }
            agreement = self._open.setdefault(
                (worker, prompt), _Agreement(pulls, num_ranks, now + self._keep_s)
            )
            agreement.num_unheard -= 1
            return agreement.pulls


class PullPolicy:
    def __init__(
        self,
        incarnation: bytes,
        config: Config,
        contents: Contents,
        directory: Directory,
        remotes: Remotes,
    ) -> None:
        self.agreements = Agreements(config.timeouts.call_s)
        self._incarnation = incarnation
        self._mode = config.cache.pull
        self._contents = contents
        self._directory = directory
        self._remotes = remotes

    def apply(self, search: Search, *, is_agreed: bool, with_ranks: bool) -> int:
        """Keeps the search to the worker's own memory if computing is sooner, and returns the
        blocks so given up. `with_ranks` is for a choice that each rank makes on its own shard."""
        plan, mode = search.plan, self._mode
        if mode == "always" or (is_agreed and mode == "auto") or not plan.has_holders():
            return 0
        members, rank = self._directory.last_known(), search.reader.rank
        worker = members.workers.get(rank.worker)
        is_listed = worker is not None and worker.profile == rank.profile
        ranks = worker.ranks if worker and is_listed else ((self._incarnation, rank),)
        if mode == "auto":
            told = self._remotes.speeds.prefill.get(rank.worker)
            prefill = told or members.prefill_speed(rank.worker)
            if not prefill or self._pulls(search, members, ranks, prefill, with_ranks):
                return 0
        hoped = plan.hit()
        own = {shard for shard, _ in ranks}
        plan.keep_to(own | set(map(disk_of, own)) if mode == "never" else own)
        if num_blocks := hoped - plan.hit():
            self._remotes.counters.add("declined_pulls")
        return num_blocks

    def _pulls(
        self, search: Search, members: Members, ranks: _Ranks, prefill: float, with_ranks: bool
    ) -> bool:
        own, hoped = {shard for shard, _ in ranks}, search.plan.hit()
        if not (gain := hoped - search.plan.hit(among=own)):
            return True
        remote = search.plan.beyond(hoped, own)
        seconds, num_bytes = self._cost(search, remote, members, ranks)
        if num_bytes < MIN_TIMED_BYTES:
            return True
        rank = search.reader.rank
        speeds = Speeds(prefill_tokens_per_s=prefill, link_bytes_per_s=num_bytes / seconds)
        pulls = should_pull(gain * rank.profile.namespace.block_size, num_bytes, speeds)
        if with_ranks and len(ranks) > 1:
            with contextlib.suppress(KVClusterError):  # then that rank will miss anyway
                first = members.shards[ranks[0][0]]
                is_here = first.incarnation == self._incarnation
                prompt = search.block_hashes[-1] + search.reader.profile.slicing
                keeper = self.agreements if is_here else self._remotes.peers.prompt(first)
                pulls = keeper.agree_to_pull(rank.worker, len(ranks), prompt, pulls)
        if not pulls:
            self._probe_links(search, remote)
        return pulls

    def _cost(
        self, search: Search, remote: _ByHolders, members: Members, ranks: _Ranks
    ) -> PullCost:
        tags = search.reader.tags
        missing = [
            Missing(tags[number], count * search.reader.page_bytes[number], holders)
            for holders, pages in remote.items()
            for number, count in enumerate(np.bincount(pages % len(tags)).tolist())
            if count
        ]
        fresh = self._remotes.speeds.link_speeds()
        pullers = (
            Puller(
                search.reader.own_tags_of(rank),
                fresh if shard == self._incarnation else members.shards[shard].link_speeds,
                disk_of(shard),
            )
            for shard, rank in ranks
        )
        links = {name: self._remotes.link_to(holder) for name, holder in search.holders.items()}
        return pull_cost(missing, pullers, links)

    def _probe_links(self, search: Search, remote: _ByHolders) -> None:
        """An unused link is not measured, so this times some pages over it, off the load's path."""
        for holder in set().union(*remote):
            owner = search.holders[holder].shard
            link = self._remotes.speeds.link(self._remotes.link_to(search.holders[holder]))
            if link.claim_probe():
                listed = [pages for holders, pages in remote.items() if holder in holders]
                keys = search.plan.keys_of(np.sort(np.concatenate(listed)))
                num_bytes = max(min(_PROBE_BYTES, int(link.value)), 2 * MIN_TIMED_BYTES)
                sizes = search.reader.profile.sizes_of(keys)
                count = num_bytes // min(sizes) + 1
                arguments = owner, keys[:count], sizes[:count]
                threading.Thread(
                    target=self._probe, args=arguments, name="kvcluster-probe", daemon=True
                ).start()

    def _probe(self, owner: ShardRecord, keys: list[bytes], sizes: list[int]) -> None:
        deadline = time.monotonic() + self._remotes.pull_s
        with (
            contextlib.suppress(TransferError, PoolError),  # a failed read has been counted
            contextlib.closing(self._remotes.begin_read(owner, keys, deadline)) as read,
        ):
            self._read_and_discard(read, sizes, deadline)
        self._remotes.counters.add("link_probes")

    def _read_and_discard(self, read: RemoteRead, sizes: list[int], deadline: float) -> None:
        window = self._contents.media.window_for(max(sizes))
        kinds = ((read.tier_of(at), sizes[at]) for at in read.granted)
        slot, is_stuck = window.acquire(read), False
        try:
            for (tier, size), positions in grouped(read.granted, kinds).items():
                path = read.path(tier or 0, window.medium)
                for some in path.cut(positions, size, window.slot_bytes):
                    read.read(some, Slots.packed(window.medium, slot, len(some), size), deadline)
        except DeviceStuckError:
            is_stuck = True
            window.retire()
            raise
        finally:
            window.release([] if is_stuck else [slot])
