"""`route` on made-up registries and index contents, against the plain estimate."""

import dataclasses
import pickle
import random
from functools import cache
from itertools import groupby
from types import SimpleNamespace

import pytest

from kvcluster import Rank, Request, Route
from kvcluster.client import holdings, routing
from kvcluster.client.identity import Identity
from kvcluster.client.search import _found, hasher_for
from kvcluster.client.selection import ALL, Selection
from kvcluster.errors import RequestHashError
from kvcluster.index.directory import Directory
from kvcluster.index.interface import Entry, TierKind
from kvcluster.index.members import Members
from kvcluster.index.spans import HolderRun
from kvcluster.metrics.counters import Counters
from kvcluster.pool.parts import RankLayout
from kvcluster.protocol.records import Placement, ShardRecord, ShardStats
from tests.builders import BLOCK, Clock, full, mla, model_with, recurrent, windowed
from tests.client.plain_router import PlainRouter

MODELS = [
    model_with(full(*range(64), heads=8)),  # its pulls are large enough to be weighed
    model_with(mla(0, 1)),
    model_with(full(0, heads=4), windowed(1)),
    model_with(full(0), recurrent(1)),
]
TIERS = [TierKind.GPU_POOL, TierKind.CPU_POOL, TierKind.HOST, TierKind.DISK]
LINKS = ["disk", *(f"node{n}{kind}" for n in range(3) for kind in ("", "-disk"))]


@cache
def ranks_of(model_number, tp):
    model = MODELS[model_number]
    return [
        Identity(
            name="", model=model, rank=rank, block_size=BLOCK, endpoint=None, labels={}, adapters={}
        )
        .attachment(RankLayout.of(model, BLOCK, rank))
        .rank
        for rank in Rank(tp=tp).all_ranks()
    ]


def shard(number, ranks, links=(), speeds=(), **fields):
    return ShardRecord(
        placement=Placement(node=number % 3, node_id="", slot=number, gpu=None),
        incarnation=b"%08d" % number,
        started_at=0,
        pid=0,
        socket="",
        tcp_address=("", 0),
        block_size=BLOCK,
        timeouts={},
        geometry=None,
        ranks=tuple(ranks),
        stored=(),
        stats=ShardStats(
            pool_bytes=0,
            used_bytes=0,
            pages=0,
            leases=0,
            nccl_links=0,
            counters={},
            link_bytes_per_s=dict(links),
            prefill_tokens_per_s=dict(speeds),
        ),
        **fields,
    )


def some(rng, items, share=0.5):
    return [each for each in items if rng.random() < share]


def random_members(rng):
    models, placed = rng.sample(range(len(MODELS)), 2), [[] for _ in range(8)]
    for name in "abcdefghij":
        fields = {
            "worker": name,
            "endpoint": f"http://{name}",
            "labels": {"zone": rng.choice("xy")},
            "is_starting": rng.random() < 0.05,
        }
        for rank in ranks_of(rng.choice(models), rng.choice([1, 1, 2])):
            tag = name.encode() * 12 * (rank.rank == 0 and rng.random() < 0.5)
            rng.choice(placed).append(dataclasses.replace(rank, cache_tag=tag, **fields))
    shards = [
        shard(
            number,
            ranks,
            links={link: 10 ** rng.uniform(6, 10) for link in some(rng, LINKS)},
            speeds={each.worker: 10 ** rng.uniform(2, 5) for each in some(rng, ranks, 0.7)},
            pull=rng.choice(["auto", "auto", "always", "never"]),
            draining=rng.random() < 0.1,
        )
        for number, ranks in enumerate(placed)
    ]
    return Members(b"", shards)


def found_in(profile, request, spans, **fields):
    hashes = hasher_for(profile.namespace).hash(request)
    blocks = range(hashes.num_loadable_blocks)
    listed = [frozenset(entry for entry, span in spans if block in span) for block in blocks]
    groups = [(list(run), entries) for entries, run in groupby(blocks, listed.__getitem__)]
    runs = [HolderRun(range(run[0], run[-1] + 1), entries) for run, entries in groups]
    return dataclasses.replace(_found(profile, hashes, runs), **fields)


def random_found(rng, members, profile, request):
    spans = []
    for incarnation in some(rng, members.shards):
        for tier in some(rng, TIERS, 0.4):
            span = range(rng.choice([0, 0, 0, 8, 24]), rng.choice([8, 24, 33, 60]))
            spans += [
                (Entry(incarnation, t, tier), span) for t, _ in some(rng, profile.slices, 0.8)
            ]
    tags = some(rng, [name.encode() * 12 for name in "abcdefghij"])
    limit = (len(request.tokens) - 1) // BLOCK
    in_engines = {tag: min(rng.choice([8, 30, 60]), limit) for tag in tags}
    return found_in(profile, request, spans, engine_blocks=in_engines)


def random_findings(rng, members, request):
    findings = {}
    for profile in members.worker_profiles:
        found = random_found(rng, members, profile, request)
        for other in some(rng, members.other_slicings(profile)):
            found = dataclasses.replace(random_found(rng, members, other, request), own=found)
        findings[profile] = RequestHashError("no") if rng.random() < 0.05 else found
    return findings


class Scheduler:
    """The real routing, over a search whose results the test gives."""

    def __init__(self, monkeypatch):
        self.clock = Clock()
        monkeypatch.setattr(routing, "time", SimpleNamespace(monotonic=self.clock))
        monkeypatch.setattr(routing, "search_any_slicing", lambda *_: self._results)
        self._routing = routing.Routing(Directory(None, self.clock), Counters())

    def route(self, members, findings, request, names=None, loads=None, selection=ALL):
        self._results = members, [findings]
        return self._routing.route([request], names, loads, selection)[0]


@pytest.fixture
def scheduler(monkeypatch):
    return Scheduler(monkeypatch)


@pytest.mark.parametrize("seed", range(30))
def test_routes_are_those_of_the_plain_estimate(scheduler, seed):
    rng, plain = random.Random(seed), PlainRouter(scheduler.clock)
    for turn in range(20):
        if turn % 10 == 0:
            members = random_members(rng)
        scheduler.clock.now += rng.choice([0, 0.01, 3])
        request = Request(
            [1] * rng.choice([0, 100, 400]) + [rng.randrange(3)] * rng.choice([5, 500])
        )
        findings = random_findings(rng, members, request)
        options = (
            rng.choice([None, some(rng, "abcdefghijk")]),
            {name: rng.choice([0, 0, 300, 10**12]) for name in some(rng, "abcdefghijk")},
            rng.choice([ALL, ALL, Selection(labels={"zone": "x"})]),
        )
        expected = plain.route(members, findings, len(request.tokens), *options)
        routes = scheduler.route(members, findings, request, *options)
        for route, other in zip(routes, expected, strict=True):
            # The times of a pull's parts may be added up in another order.
            assert route.transfer_s == pytest.approx(other.transfer_s, rel=1e-12)
            assert dataclasses.replace(route, transfer_s=other.transfer_s) == other


def shared_prompt(num_workers):
    """Every worker holds the first 8 blocks, and the first of them 8 more."""
    (rank,), request = ranks_of(0, 1), Request([1] * 400)
    shards = [shard(n, [dataclasses.replace(rank, worker=str(n))]) for n in range(num_workers)]
    spans = [
        (Entry(each.incarnation, rank.slice_tags[0], TierKind.GPU_POOL), range(8 if n else 16))
        for n, each in enumerate(shards)
    ]
    return Members(b"", shards), {rank.profile: found_in(rank.profile, request, spans)}, request


def test_the_hit_rule_runs_once_for_each_distinct_holding(scheduler, monkeypatch):
    calls, rule = [], holdings.longest_hit
    monkeypatch.setattr(holdings, "longest_hit", lambda *given: calls.append(1) or rule(*given))
    routes = scheduler.route(*shared_prompt(100))
    assert [each.local_tokens // BLOCK for each in routes] == [16] + [8] * 99
    assert len(calls) == 3  # the two holdings, and the cluster's


def test_a_route_is_an_ordinary_frozen_dataclass(scheduler):
    route, _ = scheduler.route(*shared_prompt(2))
    assert vars(route) == dataclasses.asdict(route)
    assert route == Route(**vars(route)) == pickle.loads(pickle.dumps(route))
    assert {type(each) for each in vars(route).values()} == {str, type(None), dict, int, float}
    with pytest.raises(dataclasses.FrozenInstanceError):
        route.worker = "another"
