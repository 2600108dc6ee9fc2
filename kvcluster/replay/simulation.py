"""Runs a trace through the product's stores, policy, spill planner and router, with no bytes.

This file stands in for the index and the wires. A request loads and saves at its timestamp, and
shards know each other only by the reports that they last asked for.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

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
from kvcluster.store.records import LeaseId, Origin
from kvcluster.store.spilling import Report, Spills, news_span_s, whom_to_ask
from kvcluster.store.store import Store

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
            Store(Allocator(geometry), self._clock, make_policy(setup.eviction, self._clock))
            for _ in range(setup.workers)
        ]
        self._spills = [Spills(store, self._clock) for store in self.stores]
        self._num_beats = 0
        self._heard: list[dict[bytes, Report]] = [{} for _ in self.stores]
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
        self.stores[worker].reserve(_WRITE, keys, _ORIGIN)
        self.stores[worker].commit(_WRITE)
        self._publish(worker)
        self._spill(worker)

    def _clock(self) -> float:
        return self._now

    def _beat(self) -> None:
        self._beat_at, self._num_beats = self._now, self._num_beats + 1
        span_s = news_span_s(len(self.stores), self._setup.heartbeat_s)
        reports = {
            b"%d" % n: self._spills[n].report(store.policy.news(span_s))
            for n, store in enumerate(self.stores)
        }
        for own, spills, heard in zip(reports, self._spills, self._heard, strict=True):
            heard |= {peer: reports[peer] for peer in whom_to_ask(own, reports, self._num_beats)}
            spills.hear({peer: heard[peer] for peer in reports if peer in heard})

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
        store = self.stores[worker]
        offsets = store.pin(_READ, keys, math.inf)
        absent = [at for at, offset in enumerate(offsets) if offset is None]
        if not should_pull(1, self._setup.bytes_per_token, self._setup.speeds):
            absent = []
        while absent:
            owner = max(
                range(len(self.stores)), key=lambda n: sum(holders[at] >> n & 1 for at in absent)
            )
            wanted = [at for at in absent if holders[at] >> owner & 1]
            self.stores[owner].pin(_WRITE, keys[: wanted[-1] + 1], math.inf)
            self.stores[owner].release(_WRITE)
            pulled = [keys[at] for at in wanted]
            pulled = pulled[: len(store.reserve(_WRITE, pulled, _ORIGIN, even_if_present=True))]
            store.commit(_WRITE)
            offsets = store.pin(_READ, keys, math.inf)
            self._spills[owner].lent(pulled)
            self.outcome.pulled_tokens += len(pulled) * self._trace.block_tokens
            absent = [at for at in absent if offsets[at] is None and len(pulled) == len(wanted)]
        store.release(_READ)
        return offsets.index(None) if None in offsets else len(offsets)

    def _spill(self, worker: int) -> None:
        while spill := self._spills[worker].plan():
            peer = self.stores[int(spill.peer)]
            copied = peer.reserve(_WRITE, spill.keys, _ORIGIN, worths=spill.worths)
            peer.commit(_WRITE)
            self._publish(int(spill.peer))
            self.stores[worker].mark_spare([key for key in spill.keys if key in peer])
            self.outcome.spilled_tokens += len(copied) * self._trace.block_tokens

    def _publish(self, worker: int) -> None:
        for key in self.stores[worker].drain_changes():
            if bits := self._holders.pop(key, 0) ^ 1 << worker:
                self._holders[key] = bits
