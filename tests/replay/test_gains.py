"""The hit rates that docs/replay.md reports."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from kvcluster.replay.baselines import ceiling, pooled, private_lru
from kvcluster.replay.caches import Arc, Lru, S3Fifo
from kvcluster.replay.setup import HOST, Setup
from kvcluster.replay.simulation import Simulation, simulate
from kvcluster.replay.trace import read_trace, trace_of
from kvcluster.replay.traffic import generate
from kvcluster.store.records import DISK, POOL
from tests.store.invariants import check_store

EIGHT = Setup(workers=8, capacity_tokens=400_000)


def conversation_path():
    path = Path(os.environ.get("KVCLUSTER_TEST_DATA", ""), "traces/conversation_trace.jsonl")
    if not path.is_file():
        pytest.skip("needs Mooncake's conversation trace under KVCLUSTER_TEST_DATA")
    return path


@pytest.fixture(scope="module")
def conversations():
    return read_trace(conversation_path())


def generated(kind, count):
    return trace_of(enumerate(generate(kind, count)))


def test_one_shard_under_lru_is_the_baseline():
    trace, setup = generated("agents", 300), Setup(workers=1, capacity_tokens=60_000)
    hit_rate = simulate(trace, replace(setup, eviction="lru")).hit_rate
    assert 0 < hit_rate == pooled(trace, setup) < ceiling(trace)


def test_shards_act_as_one_cache_whatever_the_routing():
    trace = generated("documents", 600)
    setup = Setup(workers=4, capacity_tokens=200_000, routing="round-robin")
    simulation = Simulation(trace, setup)
    for arrival in trace.arrivals:
        simulation.serve(arrival)
    for store in simulation.stores:
        check_store(store)
    assert simulation.outcome.hit_rate > 0.9 * pooled(trace, setup)
    assert simulation.outcome.hit_rate > 1.5 * private_lru(trace, setup).hit_rate


def test_each_tier_adds_hits_though_all_of_them_evict():
    trace = generated("documents", 300)
    pool = Setup(workers=2, capacity_tokens=40_000, routing="round-robin")
    host = replace(pool, host_tokens=120_000)
    simulation = Simulation(trace, replace(host, disk_tokens=500_000))
    for arrival in trace.arrivals:
        simulation.serve(arrival)
    for store in simulation.stores:
        check_store(store)
        assert all(use.num_evictions for use in (*store.use(), store.disk_use()))
        assert store.write_behind.num_pages == store.write_behind.num_unwritten == 0
    outcome = simulation.outcome
    assert simulate(trace, pool).hit_rate < simulate(trace, host).hit_rate < outcome.hit_rate
    assert all(outcome.hit_tokens_by_tier[tier] for tier in (POOL, HOST, DISK))
    assert outcome.hit_tokens_by_tier.total() == outcome.hit_tokens


@pytest.mark.slow
def test_conversations_with_a_disk(conversations):
    outcome = simulate(conversations, replace(EIGHT, disk_tokens=30 * EIGHT.capacity_tokens))
    assert outcome.hit_rate >= 0.37
    assert outcome.hit_tokens_by_tier[POOL] >= 0.18 * conversations.num_tokens
    assert outcome.disk_written_tokens <= 0.72 * conversations.num_tokens
    assert outcome.max_load_ratio <= 1.15


@pytest.mark.slow
@pytest.mark.parametrize(("routing", "least"), [("kvcluster", 0.185), ("round-robin", 0.183)])
def test_conversations(conversations, routing, least):
    outcome = simulate(conversations, replace(EIGHT, routing=routing))
    assert outcome.hit_rate >= least
    assert outcome.max_load_ratio <= 1.15


@pytest.mark.slow
@pytest.mark.parametrize(("capacity_tokens", "least"), [(100_000, 0.088), (1_600_000, 0.326)])
def test_conversations_at_other_capacities(conversations, capacity_tokens, least):
    setup = replace(EIGHT, capacity_tokens=capacity_tokens)
    assert simulate(conversations, setup).hit_rate >= least


@pytest.mark.parametrize(
    ("policy", "hit_rate"),
    [(Lru, 0.051), (Arc, 0.063), (S3Fifo, 0.072), (partial(S3Fifo, num_ghosts=4 * 1560), 0.098)],
)
def test_the_classic_policies_on_conversations(conversations, policy, hit_rate):
    setup = replace(EIGHT, capacity_tokens=100_000)  # 1,560 blocks in all
    assert round(pooled(conversations, setup, policy), 3) == hit_rate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "least_leads"),
    [
        ("documents", (0.05, 0.015)),
        ("one-off", (0.025, 0)),
        ("agents", (-0.02, -0.005)),
        ("shifting", (0.012, -0.005)),
    ],
)
def test_other_traffic_against_pooled_lru(kind, least_leads):
    """These are half as long as the documented traces, which saves time."""
    trace = generated(kind, 3000)
    for capacity_tokens, least in zip((100_000, 400_000), least_leads, strict=True):
        setup = replace(EIGHT, capacity_tokens=capacity_tokens)
        assert simulate(trace, setup).hit_rate - pooled(trace, setup) >= least
