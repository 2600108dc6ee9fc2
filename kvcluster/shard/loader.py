"""Secures a chain's longest hit for one rank: leased here, pulled here, or leased by its owners."""

import contextlib
import time
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvcluster.config.schema import Timeouts
from kvcluster.errors import PoolError
from kvcluster.index.directory import Directory
from kvcluster.index.interface import disk_of
from kvcluster.protocol.engine import Chain, Confirmed, Held
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.flights import Flights
from kvcluster.shard.mover import Mover, OwnPages
from kvcluster.shard.pull_policy import PullPolicy
from kvcluster.shard.reader import Reader
from kvcluster.shard.remote_read import Remotes
from kvcluster.shard.search import Search
from kvcluster.shard.stream import RemotePages, Stream
from kvcluster.store.leases import LeaseId
from kvcluster.store.load_plan import Confirm, Fetch, PageNumbers, ranges_of
from kvcluster.store.profiles import is_worth_reslicing
from kvcluster.store.records import POOL, Location, Reservation
from kvcluster.store.tiered_store import TieredStore

_PREFETCH_BYTES = 256 << 20
_SHARE_SPENT_WAITING = 0.25


@dataclass
class _Load:
    lease_id: LeaseId
    search: Search
    chain: Chain
    deadline: float
    prefetch_tier: int | None = None
    """Where a prefetch puts what it pulls."""
    landed: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Keeps what was pulled leased until the load's own lease covers it."""
    pulled_bytes: Counter[str] = field(default_factory=Counter)
    remote: list[RemotePages] = field(default_factory=list)
    """What owners keep leased for the stream."""
    boundary: int = 0
    pages: PageNumbers = field(default_factory=lambda: np.zeros(0, np.intp))
    locations: list[Location | None] = field(default_factory=list)
    """The hit as it now looks, this rank's pages of it, and where this shard has each."""


class _Outlook(NamedTuple):
    """Its fields are those of `Held`."""

    shared_blocks: int
    declined_blocks: int


class Loader:
    def __init__(
        self,
        own: ShardRecord,
        contents: Contents,
        directory: Directory,
        remotes: Remotes,
        mover: Mover,
        policy: PullPolicy,
        timeouts: Timeouts,
    ) -> None:
        self._own = own
        self._contents = contents
        self._directory = directory
        self._remotes = remotes
        self._mover = mover
        self._policy = policy
        self._timeouts = timeouts
        self._flights = Flights()

    def confirm(self, reader: Reader, block_hashes: list[bytes]) -> Confirmed:
        deadline = time.monotonic() + self._timeouts.call_s / 2
        search, _ = self._search(reader, block_hashes, is_load=False, is_agreed=False)
        while step := search.plan.next_step(search.plan.hit(), search.choose):
            self._confirm(search, Confirm(*step), deadline)
        hit, workers = search.plan.hit(), self._directory.last_known().workers
        ranks = workers[reader.rank.worker].ranks if reader.rank.worker in workers else ()
        shards = {self._own.incarnation, *(shard for shard, _ in ranks)}
        in_memory, with_disks = (
            round(hit * search.plan.share_in(holders, hit))
            for holders in (shards, {*shards, *map(disk_of, shards)})
        )
        size = reader.rank.profile.namespace.block_size
        return Confirmed(hit * size, in_memory * size, (with_disks - in_memory) * size)

    def begin_load(
        self, lease_id: LeaseId, reader: Reader, chain: Chain
    ) -> tuple[Held, Stream | None]:
        """Unless the hit is empty, the lease stays open, and the stream must be closed."""
        deadline = time.monotonic() + self._timeouts.pull_s
        search, outlook = self._search(
            reader, chain.block_hashes, is_load=True, is_agreed=chain.is_agreed
        )
        load, reader = _Load(lease_id, search, chain, deadline), search.reader
        num_slices, hoped = len(reader.tags), search.plan.hit()
        try:
            self._secure(load)
            stream, streamed = self._stream_for(load)
        except BaseException:
            self._abandon(load)
            raise
        if not load.boundary:
            self._abandon(load)
        is_here = np.array([at is not None for at in load.locations], bool)
        ranges = ranges_of(load.pages[is_here], num_slices, list(filter(None, load.locations)))
        host_bytes = sum(
            len(each.blocks) * reader.page_bytes[each.slice_number]
            for each in ranges
            if each.tier != POOL
        )
        self._remotes.counters.add("promoted_bytes", host_bytes)
        return Held(
            num_blocks=load.boundary,
            ranges=ranges,
            source=reader.source,
            pulled_bytes=dict(load.pulled_bytes + Counter(host=host_bytes)),
            streamed_bytes=streamed,
            shared_blocks=outlook.shared_blocks,
            declined_blocks=outlook.declined_blocks,
            failure=search.failure if load.boundary < hoped or search.failure == "index" else None,
        ), stream

    def prefetch(self, reader: Reader, chain: Chain) -> int:
        """Brings the hit into the highest tier with room for it, and returns the bytes moved."""
        deadline = time.monotonic() + self._timeouts.pull_s
        search, _ = self._search(reader, chain.block_hashes, is_load=True, is_agreed=True)
        load = _Load(self._mover.new_lease(), search, chain, deadline)
        try:
            with self._contents as store:
                self._lease_what_is_here(load)
                lacking = search.reader.bytes_of(
                    search.plan.keys_of(search.plan.not_here(load.pages))
                )
                load.prefetch_tier = store.tier_with_room(lacking, chain.origin.salt)
            if load.prefetch_tier is None:  # a part would evict much, and may not be loadable
                return 0
            self._secure(load)
            return load.pulled_bytes.total() + self._copy_up(load)
        finally:
            self._abandon(load)

    def _search(
        self, reader: Reader, block_hashes: list[bytes], *, is_load: bool, is_agreed: bool
    ) -> tuple[Search, _Outlook]:
        """Chooses the slicing with the longest hit that is worth pulling, or the rank's own."""

        def explore(each: Reader) -> Search:
            search = Search(self._own, self._remotes, each, block_hashes, each.num_own * is_load)
            search.explore(self._contents, self._directory)
            return search

        own = explore(reader)
        own_hit, others, declined_blocks = own.plan.hit(), [], 0
        if own.failure is None and own_hit < len(block_hashes):
            slicings = self._directory.last_known().other_slicings(reader.profile)
            others = list(filter(self._can_stream, map(explore, map(reader.reading, slicings))))
        shared_blocks = max(each.plan.shared_blocks() for each in (own, *others))
        best = max(others, key=lambda each: each.plan.hit(), default=own)

        def is_better() -> bool:
            hit = best.plan.hit()
            return best is not own and (
                own_hit < hit if is_agreed else is_worth_reslicing(own_hit, hit)
            )

        if is_better():
            declined_blocks = self._policy.apply(best, is_agreed=is_agreed, with_ranks=is_load)
        if not is_better():
            best, declined = own, self._policy.apply(own, is_agreed=is_agreed, with_ranks=is_load)
            declined_blocks = max(declined_blocks, declined)
        return best, _Outlook(shared_blocks, declined_blocks)

    def _can_stream(self, search: Search) -> bool:
        """Another slicing's pages may be too large for any window that there is memory for."""
        try:
            if search.plan.has_holders():
                self._contents.media.window_for(max(search.reader.page_bytes))
        except PoolError:
            return False
        return True

    def _secure(self, load: _Load) -> None:
        search, plan = load.search, load.search.plan
        with load.landed:
            while self._lease_what_is_here(load) and (
                step := plan.next_step(load.boundary, search.choose)
            ):
                if isinstance(step, Confirm):
                    self._confirm(search, step, load.deadline)
                else:
                    with search.asking(step.holder, load.deadline):
                        self._fetch(load, step)

    def _lease_what_is_here(self, load: _Load) -> bool:
        """False, with an empty hit, if an invalidation has voided the load."""
        plan, chain = load.search.plan, load.chain
        with self._contents as store:
            plan.see_here(store.has(plan.keys))
            is_admitted = self._contents.admits(chain.origin, chain.began_at)
            load.boundary = plan.hit() if is_admitted else 0
            load.pages = plan.own_pages(load.boundary)
            keys = plan.keys_of(load.pages)
            load.locations = store.begin_read(load.lease_id, keys, self._timeouts.lease_s)
        if not is_admitted:
            load.search.failure = "invalidated"
        return is_admitted

    def _confirm(self, search: Search, step: Confirm, deadline: float) -> None:
        with search.asking(step.holder, deadline):
            keys = search.plan.keys_of(step.pages)
            owner = search.holders[step.holder].shard
            search.plan.answered(step, self._remotes.has(owner, keys, deadline))

    def _fetch(self, load: _Load, step: Fetch) -> None:
        """Pulls the pages that the store will keep. The rest stay leased for the stream."""
        if load.prefetch_tier is not None:
            step = self._next_piece(load, step)
        plan, keys = load.search.plan, load.search.plan.keys_of(step.pages)
        # A load that has long waited for another's pull, such as a prefetch, streams instead.
        wait_until = load.deadline - self._timeouts.pull_s * (1 - _SHARE_SPENT_WAITING)
        with self._flights.lead(keys, wait_until) as leads:
            with self._contents as store:
                if store.has(keys[:1])[0] or (not leads and time.monotonic() < wait_until):
                    return  # the other pull may have brought them
            granted = load.search.begin_read(step, load.boundary, load.deadline)
            try:
                # A load streams what is on disk, so that its copy overlaps the read.
                streams = granted.read.holder.is_disk and load.prefetch_tier is None
                rest = self._keep(load, granted) if leads and not streams else granted
            except BaseException:
                granted.read.close()
                raise
        if len(rest.pages):
            load.remote.append(rest)
        else:
            granted.read.close()
        plan.answered(step, np.isin(step.pages, rest.pages))

    def _next_piece(self, load: _Load, step: Fetch) -> Fetch:
        """A prefetch can be as large as a host tier. So it goes in pieces that each take a small
        part of a deadline of their own, and loads can use a piece as soon as it has landed."""
        pull_s, holder = self._timeouts.pull_s, load.search.holders[step.holder]
        num_bytes = min(_PREFETCH_BYTES, self._remotes.speed_of(holder) * pull_s / 8)
        sizes = load.search.reader.profile.sizes_of(load.search.plan.keys_of(step.pages))
        count = max(int(np.searchsorted(np.cumsum(sizes), num_bytes, "right")), 1)
        load.deadline = time.monotonic() + pull_s
        return step._replace(pages=step.pages[:count])

    def _keep(self, load: _Load, granted: RemotePages) -> RemotePages:
        """Returns the pages that were not pulled into a tier."""
        contents, chain, read = self._contents, load.chain, granted.read
        reader, plan = load.search.reader, load.search.plan

        def to_keep(pages: PageNumbers) -> PageNumbers:
            return np.flatnonzero(reader.keeps(*plan.blocks_and_slices(pages)))

        wanted, lacking = granted.part(to_keep(granted.pages)), plan.not_here(load.pages)
        keys, hit_keys = plan.keys_of(wanted.pages), plan.keys_of(lacking[to_keep(lacking)])
        origin = reader.origin_of(chain)

        def reserve(store: TieredStore, lease: LeaseId, protected: Container[int]) -> Reservation:
            if contents.is_draining or not contents.admits(chain.origin, chain.began_at):
                return Reservation()
            if (tier := load.prefetch_tier) is not None:
                return store.begin_prefetch(lease, keys, origin, tier, protected)
            return store.begin_pull(lease, keys, origin, reader.bytes_of(hit_keys))

        move = self._mover.move(read, wanted.positions.tolist(), reserve, load.deadline)
        moved = load.landed.enter_context(move)
        load.pulled_bytes += moved.bytes_by_path
        for transport, num_bytes in moved.bytes_by_path.items():
            self._remotes.counters.add(f"pulled_bytes.{transport}", num_bytes)
        if moved.keys and not read.holder.is_disk:
            owner = read.owner
            self._remotes.peers.notify(owner, lambda peer: peer.kept(owner.incarnation, moved.keys))
        return granted.part(np.flatnonzero(~np.isin(granted.positions, moved.positions)))

    def _stream_for(self, load: _Load) -> tuple[Stream | None, dict[str, int]]:
        """Returns the stream of the pages that are not here, and its bytes by transport."""
        if not load.remote:
            return None, {}
        search, reader = load.search, load.search.reader
        window = self._contents.media.window_for(max(reader.page_bytes))
        absent = search.plan.not_here(load.pages)
        remote, expected, concurrency = [], Counter[str](), 1
        for each in load.remote:
            needed = each.part(np.flatnonzero(np.isin(each.pages, absent)))
            if not len(needed.pages):
                each.read.close()
                continue
            remote.append(needed)
            num_bytes = reader.bytes_of(search.plan.keys_of(needed.pages))
            tier = each.read.tier_of(int(needed.positions[0])) or POOL
            path = each.read.path(tier, window.medium)
            concurrency = max(concurrency, path.concurrency)
            expected[path.name] += num_bytes
        if not remote:
            return None, {}
        arguments = reader.page_bytes, search.refetch, concurrency, self._timeouts.pull_s
        return Stream(window, remote, *arguments), dict(expected)

    def _copy_up(self, load: _Load) -> int:
        """Copies a prefetched hit from lower tiers into the pool, if it fits. Returns the bytes."""
        contents, chain, counters = self._contents, load.chain, self._remotes.counters
        located = zip(load.search.plan.keys_of(load.pages), load.locations, strict=True)
        lower = {key: at for key, at in located if at and at.tier != POOL}
        keys, origin = list(lower), load.search.reader.origin_of(chain)

        def is_valid() -> bool:
            with contents as store:
                return store.renew(load.lease_id, 0)

        def reserve(store: TieredStore, lease: LeaseId, protected: Container[int]) -> Reservation:
            if not (keys and contents.admits(chain.origin, chain.began_at) and is_valid()):
                return Reservation()
            if store.tier_with_room(store.bytes_of(keys), origin.salt) != POOL:
                return Reservation()
            return store.begin_prefetch(lease, keys, origin, POOL, protected)

        source = OwnPages(contents.media, keys, list(lower.values()), is_valid)
        try:
            with self._mover.move(source, range(len(keys)), reserve, load.deadline) as moved:
                counters.add("promoted_bytes", moved.bytes_by_path.total())
                return moved.bytes_by_path.total()
        except Exception:
            counters.add("failed_promotions")
            raise

    def _abandon(self, load: _Load) -> None:
        with self._contents as store:
            store.release(load.lease_id)
        for each in load.remote:
            each.read.close()
