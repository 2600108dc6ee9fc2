"""Runs a trace through the product's stores, load plan, spills and router, with no bytes.

This file stands in for the index and the wires. A request loads and saves at its timestamp, and
shards know each other only by the gossip that they last asked for.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, groupby

from kvcluster.pool.allocator import Allocator
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.specs import MHASpec
from kvcluster.replay.outcome import Outcome
from kvcluster.replay.setup import Setup
from kvcluster.replay.trace import Arrival, Trace
from kvcluster.routing.cost import Candidate
from kvcluster.routing.recent import sample_blocks
from kvcluster.routing.router import Router
from kvcluster.routing.speeds import should_pull
from kvcluster.store.eviction.policy import make_policy
from kvcluster.store.leases import LeaseId
from kvcluster.store.load_plan import LoadPlan, Step
from kvcluster.store.records import Origin
from kvcluster.store.spilling import Gossip, gossip_span_s, whom_to_ask
from kvcluster.store.tiered_store import TieredStore

_PAGE = MHASpec(name="full", layers=1, heads=1, head_dim=1, v_head_dim=1, dtype="float16")
_ORIGIN = Origin(b"replay")
_READ, _WRITE = LeaseId(b"replay", 0), LeaseId(b"replay", 1)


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
        # Room that the trace could never fill would only take memory here.
        most = 2 * sum(len(each.blocks) for each in trace.arrivals) + 1
        num_pages = min(setup.capacity_tokens // trace.block_tokens, most)
        geometry = PoolGeometry.single_band(_PAGE, _PAGE.entry_bytes * (num_pages + 1), 1)
        self.stores = [
            TieredStore(
                [Allocator(geometry)], self._clock, make_policy(setup.eviction, self._clock)
            )
            for _ in range(setup.workers)
        ]
        self._num_beats = 0
        self._heard: list[dict[bytes, Gossip]] = [{} for _ in self.stores]
        self._router = Router(self._clock)
        self._holders: dict[bytes, int] = {}
        """The index: a bit for each worker."""

    def serve(self, arrival: Arrival) -> None:
        self._now = arrival.at_s
        if self._now >= self._beat_at + self._setup.heartbeat_s:
            self._beat()
        keys = [b"\0" + block.to_bytes(7, "little") for block in arrival.blocks]
        loadable = keys[: len(self._trace.loadable(arrival))]
        holders = []
        for key in loadable:
            if not (bits := self._holders.get(key, 0)):
                break
            holders.append(bits)
        worker = self._route(arrival, loadable, holders)
        num_blocks = self._load(worker, loadable[: len(holders)], holders)
        self.outcome.count(worker, arrival.num_tokens, num_blocks * self._trace.block_tokens)
        self.stores[worker].begin_save(_WRITE, keys, _ORIGIN)
        _finish(self.stores[worker], _WRITE)
        self._publish(worker)
        self._spill(worker)

    def _clock(self) -> float:
        return self._now

    def _beat(self) -> None:
        self._beat_at, self._num_beats = self._now, self._num_beats + 1
        span_s = gossip_span_s(len(self.stores), self._setup.heartbeat_s)
        told = {b"%d" % n: store.spills.gossip(span_s) for n, store in enumerate(self.stores)}
        for own, store, heard in zip(told, self.stores, self._heard, strict=True):
            heard |= {peer: told[peer] for peer in whom_to_ask(own, told, self._num_beats)}
            store.spills.hear({peer: heard[peer] for peer in told if peer in heard})

    def _route(self, arrival: Arrival, keys: Sequence[bytes], holders: Sequence[int]) -> int:
        setup, size = self._setup, self._trace.block_tokens
        if setup.routing == "round-robin":
            return self.outcome.requests % setup.workers
        prefix = [((block + 1) * size, keys[block]) for block in sample_blocks(len(keys))]
        runs = [(bits, len(list(run))) for bits, run in groupby(holders)]
        candidates = [
            Candidate(
                name=str(worker),
                cached_tokens=len(holders) * size,
                pool_tokens=size * sum(length for bits, length in runs if bits >> worker & 1),
                bytes_per_token=setup.bytes_per_token,
                speeds=setup.speeds,
                prefix=prefix,
            )
            for worker in range(setup.workers)
        ]
        return int(self._router.route(arrival.num_tokens, candidates)[0].name)

    def _load(self, worker: int, keys: list[bytes], holders: Sequence[int]) -> int:
        store, plan = self.stores[worker], LoadPlan(keys, [None], num_own=1)
        if should_pull(1, self._setup.bytes_per_token, self._setup.speeds):
            for bits, run in groupby(range(len(keys)), holders.__getitem__):
                blocks = list(run)
                for holder in range(len(self.stores)):
                    if bits >> holder & 1 and holder != worker:
                        plan.add_holder(b"%d" % holder, blocks, 0)
        while True:
            plan.see_here(store.has(keys))
            boundary = plan.hit()
            store.begin_read(_READ, keys[:boundary], math.inf)
            if (step := plan.next_step(boundary, _holder_with_most)) is None:
                store.release(_READ)
                return boundary
            is_kept = self._pull(store, plan, step, boundary)
            plan.answered(step, [not is_kept] * len(step.pages))

    def _pull(self, store: TieredStore, plan: LoadPlan, step: Step, boundary: int) -> bool:
        """True if the store keeps the pages. Otherwise they stream through to the engine."""
        owner, keys = self.stores[int(step.holder)], plan.keys_of(step.pages)
        owner.begin_read(_WRITE, plan.keys[: step.pages[-1] + 1], math.inf)
        owner.release(_WRITE)
        self.outcome.pulled_tokens += len(keys) * self._trace.block_tokens
        lacking = store.bytes_of(plan.keys_of(plan.not_here(plan.own_pages(boundary))))
        if not store.begin_pull(_WRITE, keys, _ORIGIN, lacking).locations:
            return False
        _finish(store, _WRITE)
        owner.spills.kept_by_peer(keys)
        return True

    def _spill(self, worker: int) -> None:
        spills = self.stores[worker].spills
        while spill := spills.plan():
            peer = self.stores[int(spill.peer)]
            copied = peer.begin_spill(_WRITE, spill).locations
            _finish(peer, _WRITE)
            self._publish(int(spill.peer))
            spills.mark_spare(list(compress(spill.keys, peer.has(spill.keys))))
            self.outcome.spilled_tokens += len(copied) * self._trace.block_tokens

    def _publish(self, worker: int) -> None:
        for event in self.stores[worker].drain_events():
            for key in event.keys:
                if bits := self._holders.pop(key, 0) ^ 1 << worker:
                    self._holders[key] = bits


def _finish(store: TieredStore, lease_id: LeaseId) -> None:
    store.commit(lease_id)
    store.release(lease_id)


def _holder_with_most(num_pages: Mapping[bytes, int]) -> bytes:
    return max(sorted(num_pages, key=int), key=num_pages.__getitem__)
