"""Runs a trace through the product's stores, load plan, spills and router, with no bytes.

This file stands in for the wires. A request loads and saves at its timestamp, and shards
know each other only by the gossip that they last asked for.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, groupby

from kvcluster.replay.index import Index, holder_of, is_disk, worker_of
from kvcluster.replay.outcome import Outcome
from kvcluster.replay.setup import HOST, TIERS, Setup
from kvcluster.replay.tiers import ORIGIN, READ, WRITE, finish, make_store, save, write_behind
from kvcluster.replay.trace import Arrival, Trace
from kvcluster.routing.cost import Candidate
from kvcluster.routing.pull_cost import Missing, Puller, pull_cost
from kvcluster.routing.recent import sample_blocks
from kvcluster.routing.router import Router
from kvcluster.routing.speeds import OWN_DISK, Speeds, disk_link, should_pull
from kvcluster.store.load_plan import LoadPlan, Step
from kvcluster.store.neighbours import gossip_span_s, neighbours_of, whom_to_ask
from kvcluster.store.records import DISK, POOL
from kvcluster.store.spilling import Gossip

_SLICE, _PEER = b"", "peer"
_Runs = Sequence[tuple[int, range]]
"""A prefix's blocks in order, with the listing that each run of them shares."""


def simulate(trace: Trace, setup: Setup, advance: Callable[[], object] = lambda: None) -> Outcome:
    """`advance` is called after each request."""
    simulation = Simulation(trace, setup)
    for arrival in trace.arrivals:
        simulation.serve(arrival)
        advance()
    return simulation.outcome


class Simulation:
    def __init__(self, trace: Trace, setup: Setup) -> None:
        self.outcome = Outcome.of(setup.workers)
        self._trace = trace
        self._setup = setup
        self._now = 0.0
        self._beat_at = -math.inf
        self.stores = [make_store(trace, setup, self._clock) for _ in range(setup.workers)]
        self._num_beats = 0
        self._heard: list[dict[bytes, Gossip]] = [{} for _ in self.stores]
        names = [holder_of(each) for each in range(setup.workers)]
        self._neighbours = {own: neighbours_of(own, names) for own in names}
        self._router = Router(self._clock)
        self._index = Index(setup.workers)
        self._block_bytes = trace.block_tokens * setup.bytes_per_token
        self._links = {holder_of(each): _PEER for each in range(setup.workers)}
        self._links |= {holder_of(each, DISK): disk_link(_PEER) for each in range(setup.workers)}
        self._link_speeds = {
            _PEER: setup.speeds.link_bytes_per_s,
            OWN_DISK: setup.disk_bytes_per_s,
            disk_link(_PEER): setup.peer_disk_bytes_per_s,
        }

    def serve(self, arrival: Arrival) -> None:
        self._now = arrival.at_s
        if self._now >= self._beat_at + self._setup.heartbeat_s:
            self._beat()
        keys = [b"\0" + block.to_bytes(7, "little") for block in arrival.blocks]
        loadable = keys[: len(self._trace.loadable(arrival))]
        listings = self._index.prefix(loadable)
        runs = [
            (listing, range((blocks := list(run))[0], blocks[-1] + 1))
            for listing, run in groupby(range(len(listings)), listings.__getitem__)
        ]
        worker, size = self._route(arrival, loadable, runs), self._trace.block_tokens
        tiers = self._load(worker, loadable[: len(listings)], runs)
        self.outcome.count(worker, arrival.num_tokens, len(tiers) * size)
        self.outcome.hit_tokens_by_tier.update({tier: tiers.count(tier) * size for tier in TIERS})
        save(self.stores[worker], keys)
        self._publish(worker)
        self._spill(worker)

    def _clock(self) -> float:
        return self._now

    def _beat(self) -> None:
        self._beat_at, self._num_beats = self._now, self._num_beats + 1
        span_s = gossip_span_s(len(self._neighbours[holder_of(0)]), self._setup.heartbeat_s)
        told = {holder_of(n): store.spills.gossip(span_s) for n, store in enumerate(self.stores)}
        for own, store, heard in zip(told, self.stores, self._heard, strict=True):
            asked = whom_to_ask(self._neighbours[own], self._num_beats)
            heard |= {peer: told[peer] for peer in asked}
            store.spills.hear(heard)

    def _route(self, arrival: Arrival, keys: Sequence[bytes], runs: _Runs) -> int:
        setup, size, index = self._setup, self._trace.block_tokens, self._index
        if setup.routing == "round-robin":
            return self.outcome.requests % setup.workers
        prefix = [((block + 1) * size, keys[block]) for block in sample_blocks(len(keys))]

        def tokens_in(mask: int) -> int:
            return size * sum(len(blocks) for listing, blocks in runs if listing & mask)

        candidates = [
            Candidate(
                name=str(worker),
                cached_tokens=tokens_in(~0),
                pool_tokens=(in_pool := tokens_in(index.bit(worker, POOL))),
                host_tokens=tokens_in(index.bit(worker, POOL) | index.bit(worker, HOST)) - in_pool,
                bytes_per_token=setup.bytes_per_token,
                speeds=self._speeds(worker, runs),
                prefix=prefix,
            )
            for worker in range(setup.workers)
        ]
        return int(self._router.route(arrival.num_tokens, candidates)[0].name)

    def _speeds(self, worker: int, runs: _Runs) -> Speeds:
        """The link's speed is that at which the worker would fetch what its memory lacks."""
        index, own = self._index, self._index.memory_of(worker)
        lacking = [(listing, blocks) for listing, blocks in runs if not listing & own]
        if not any(index.is_on_a_disk(listing) for listing, _ in lacking):
            return self._setup.speeds
        missing = [
            Missing(_SLICE, round(len(blocks) * self._block_bytes), frozenset(index.holders(each)))
            for each, blocks in lacking
        ]
        puller = Puller([_SLICE], self._link_speeds, holder_of(worker, DISK))
        seconds, num_bytes = pull_cost(missing, [puller], self._links)
        return replace(self._setup.speeds, link_bytes_per_s=num_bytes / seconds)

    def _load(self, worker: int, keys: list[bytes], runs: _Runs) -> list[int]:
        """Returns the tier that each block of the hit came from."""
        store, plan = self.stores[worker], LoadPlan(keys, [None], num_own=1)
        if should_pull(1, self._setup.bytes_per_token, self._speeds(worker, runs)):
            for listing, blocks in runs:
                for holder in self._index.holders(listing):
                    if holder != holder_of(worker):
                        plan.add_holder(holder, slice(blocks.start, blocks.stop), 0)
        fetched_from: dict[int, int] = {}
        while True:
            plan.see_here(store.has(keys))
            boundary = plan.hit()
            here = store.begin_read(READ, keys[:boundary], math.inf)
            if (step := plan.next_step(boundary, partial(self._choose, worker))) is None:
                store.release(READ)
                tiers = {block: at.tier for block, at in enumerate(here) if at} | fetched_from
                return [tiers[block] for block in range(boundary)]
            fetched_from |= self._read(worker, plan, step)
            # What is on a disk streams through to the engine.
            is_kept = not is_disk(step.holder) and self._keep(worker, plan, step, boundary)
            plan.answered(step, [not is_kept] * len(step.pages))

    def _choose(self, worker: int, num_pages: Mapping[bytes, int]) -> bytes:
        """Picks the fastest holder, then memory before a disk, then the one with the most pages."""

        def merit(holder: bytes) -> tuple[float, bool, int, int]:
            link = OWN_DISK if holder == holder_of(worker, DISK) else self._links[holder]
            speed = self._link_speeds[link]
            return speed, not is_disk(holder), num_pages[holder], -worker_of(holder)

        return max(num_pages, key=merit)

    def _read(self, worker: int, plan: LoadPlan, step: Step) -> dict[int, int]:
        """Has the holder serve the step's blocks, and returns the tier of each."""
        owner, chain = self.stores[worker_of(step.holder)], plan.keys[: step.pages[-1] + 1]
        located = owner.begin_read(WRITE, chain, math.inf, tiers=TIERS)
        owner.release(WRITE)
        if worker_of(step.holder) != worker:
            self.outcome.pulled_tokens += len(step.pages) * self._trace.block_tokens
        return {block: at.tier for block in step.pages.tolist() if (at := located[block])}

    def _keep(self, worker: int, plan: LoadPlan, step: Step, boundary: int) -> bool:
        """True if the store keeps the pages. Otherwise they stream through to the engine."""
        store, keys = self.stores[worker], plan.keys_of(step.pages)
        lacking = store.bytes_of(plan.keys_of(plan.not_here(plan.own_pages(boundary))))
        if not store.begin_pull(WRITE, keys, ORIGIN, lacking).locations:
            return False
        finish(store, WRITE)
        self.stores[worker_of(step.holder)].spills.kept_by_peer(keys)
        return True

    def _spill(self, worker: int) -> None:
        spills = self.stores[worker].spills
        while spill := spills.plan():
            peer = self.stores[int(spill.peer)]
            copied = peer.begin_spill(WRITE, spill).locations
            finish(peer, WRITE)
            self._publish(int(spill.peer))
            spills.mark_spare(list(compress(spill.keys, peer.has(spill.keys))))
            self.outcome.spilled_tokens += len(copied) * self._trace.block_tokens

    def _publish(self, worker: int) -> None:
        """Writes the worker's queued pages to its disk, and tells the index what has changed."""
        store = self.stores[worker]
        num_pages = write_behind(store, self._block_bytes)
        self.outcome.disk_written_tokens += num_pages * self._trace.block_tokens
        self._index.publish(worker, store.drain_events())
