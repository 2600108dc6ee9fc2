"""Runs a `LoadPlan` against this shard's store, the index and the other shards."""

import contextlib
import heapq
import time
from collections.abc import Iterator, Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from kvcluster.errors import KVClusterError, TransferError
from kvcluster.index.directory import Directory
from kvcluster.index.interface import Entry, TierKind, disk_of
from kvcluster.index.members import Members
from kvcluster.index.spans import Span
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.reader import Reader
from kvcluster.shard.remote_read import Holder, RemoteRead, Remotes
from kvcluster.shard.stream import RemotePages
from kvcluster.store.load_plan import Fetch, LoadPlan, PageNumbers

_MUCH_SLOWER = 10
_MAX_HOLDERS = 32
"""For one slice of one block. More would only make the plan slow."""


class Search:
    """One chain's plan, and what its holders stand for."""

    def __init__(
        self,
        own: ShardRecord,
        remotes: Remotes,
        reader: Reader,
        block_hashes: list[bytes],
        num_own: int,
    ) -> None:
        """`own` is this shard. Of the reader's slices, the first `num_own` are to be loaded."""
        self.reader = reader
        self.block_hashes = block_hashes
        self.plan = LoadPlan(reader.keys(block_hashes), reader.tails, num_own)
        self.holders: dict[bytes, Holder] = {}
        self.failure: str | None = None
        """The latest reason why the hit may be shorter than the cluster's contents allow."""
        self._own = own
        self._remotes = remotes
        self._slice_numbers = {tag: number for number, tag in enumerate(reader.tags)}
        self._first_failures: dict[bytes, RemoteRead] = {}

    def explore(self, contents: Contents, directory: Directory) -> None:
        """Finds what this shard has, and who else the index lists."""
        with contents as store:
            self.plan.see_here(store.has(self.plan.keys))
            on_disk = store.disk.has(self.plan.keys)
        try:
            if blocks := self.plan.blocks_to_probe():
                self._probe(directory, blocks)
        except KVClusterError:
            self.failure = "index"
            self._presume_siblings(directory)
        if any(on_disk):  # last, or the probe would not look for faster copies
            by_slice = np.reshape(on_disk, (len(self.block_hashes), -1)).T
            for tag, row in zip(self.reader.tags, by_slice, strict=True):
                self._add_holder(Holder(self._own, True), np.flatnonzero(row).tolist(), tag)

    def choose(self, num_pages: Mapping[bytes, int]) -> bytes:
        """Picks among the holders whose link is about the fastest: one on this node if there is
        one, and then the one with the most pages. Each shard has its own order for ties, which
        spreads the pulls of a popular prefix and keeps its links few. A disk is read only if no
        memory is faster."""
        speeds = {each: self._remotes.speed_of(self.holders[each]) for each in num_pages}
        in_memory = (speed for each, speed in speeds.items() if not self.holders[each].is_disk)
        floor, disk_floor = max(speeds.values()) / _MUCH_SLOWER, max(in_memory, default=0)
        fast = (
            each
            for each, speed in speeds.items()
            if speed > floor and (speed > disk_floor or not self.holders[each].is_disk)
        )

        def merit(holder: bytes) -> tuple[bool, int, int]:
            is_near = self.holders[holder].shard.placement.node_id == self._own.placement.node_id
            return is_near, num_pages[holder], xxh3_64_intdigest(self._own.incarnation + holder)

        return max(fast, key=merit)

    @contextlib.contextmanager
    def asking(self, holder: bytes, deadline: float) -> Iterator[None]:
        """Tells the plan if the block fails, or ends past the deadline."""
        try:
            yield
        except TransferError as error:
            self.failure = error.reason
            self.plan.failed(holder)
        if time.monotonic() > deadline:
            self.plan.keep_to(set())

    def begin_read(self, step: Fetch, boundary: int, deadline: float) -> RemotePages:
        """Has the holder lease the step's pages, and returns those that it has."""
        pages = self.plan.own_pages(boundary)
        wanted = np.searchsorted(pages, step.pages)
        chain = self.plan.keys_of(pages[: wanted[-1] + 1])
        owner = self.holders[step.holder].shard
        read = self._remotes.begin_read(owner, chain, deadline, wanted.tolist())
        if len(read.granted) < len(wanted):
            self._remotes.counters.add("stale_hints")
        granted = np.array(read.granted, np.intp)
        return RemotePages(read, granted, step.pages[granted])

    def refetch(self, failed: RemoteRead, pages: PageNumbers, reason: str) -> list[RemotePages]:
        """Secures the pages again after a read has failed in mid-stream, or raises."""
        plan, owner, found = self.plan, failed.owner.incarnation, []
        boundary, deadline = plan.hit(), time.monotonic() + self._remotes.pull_s
        plan.lost(pages)
        # A lease may only have expired while the stream waited, so its holder is asked once more.
        # Each range that was in flight reports the same failed read.
        is_first = self._first_failures.setdefault(owner, failed) is failed
        if not (is_first and reason in ("lease", "ticket")):
            plan.failed(disk_of(owner))
            if reason != "disk":
                plan.failed(owner)
        while plan.hit() == boundary and (step := plan.next_step(boundary, self.choose)):
            with self.asking(step.holder, deadline):
                found.append(self.begin_read(Fetch(*step), boundary, deadline))
                plan.answered(step, np.isin(step.pages, found[-1].pages))
        if plan.hit() != boundary:
            for each in found:
                each.read.close()
            raise TransferError("no other shard has the pages", reason)
        return found

    def _probe(self, directory: Directory, blocks: range) -> None:
        members, [runs] = directory.probe([Span.of(self.block_hashes, blocks)])
        for some, entries in runs:
            by_slice: dict[bytes, list[Entry]] = {tag: [] for tag in self._slice_numbers}
            for entry in entries:
                if entry.slice_tag in by_slice and entry.is_page:
                    by_slice[entry.slice_tag].append(entry)
            for tag, listed in by_slice.items():
                for entry in self._likeliest(members, listed):
                    holder = Holder(members.shards[entry.incarnation], entry.tier is TierKind.DISK)
                    self._add_holder(holder, slice(some.start, some.stop), tag)

    def _likeliest(self, members: Members, entries: list[Entry]) -> list[Entry]:
        """Keeps the worker's own shards, then this node's, and memory before disks."""
        if len(entries) <= _MAX_HOLDERS:
            return entries
        worker, own = members.workers.get(self.reader.rank.worker), self._own
        siblings = {shard for shard, _ in worker.ranks} if worker else set()

        def distance(entry: Entry) -> tuple[bool, bool, bool, int]:
            shard = entry.incarnation
            is_far = members.shards[shard].placement.node_id != own.placement.node_id
            turn = xxh3_64_intdigest(own.incarnation + shard)
            return shard not in siblings, entry.tier is TierKind.DISK, is_far, turn

        return heapq.nsmallest(_MAX_HOLDERS, entries, distance)

    def _presume_siblings(self, directory: Directory) -> None:
        """Without an index, each of the worker's other ranks may have any page of its slices."""
        own = self.reader.rank
        for shard in directory.last_known().shards.values():
            for rank in shard.ranks:
                if (rank.worker, rank.profile) == (own.worker, own.profile):
                    for tag in self._slice_numbers.keys() & rank.slice_tags:
                        self._add_holder(Holder(shard), slice(None), tag)

    def _add_holder(self, holder: Holder, blocks: list[int] | slice, tag: bytes) -> None:
        name = disk_of(holder.shard.incarnation) if holder.is_disk else holder.shard.incarnation
        if name != self._own.incarnation:
            self.holders[name] = holder
            self.plan.add_holder(name, blocks, self._slice_numbers[tag])
