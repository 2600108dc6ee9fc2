"""Prefetch, pin and drain, between real shards."""

import subprocess
import sys

import pytest

from kvcluster import Rank, Request
from kvcluster.errors import ConfigError, DeploymentError, UnavailableError
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    checked_load,
    eventually,
    fresh_request,
    full,
    mla,
    model_with,
    random_kv,
    recurrent,
    saved_prompt,
)
from tests.in_process import room_for, starting

SCHEDULER = """
import sys, kvcluster
request = kvcluster.Request([n % 1000 for n in range(129)], salt=sys.argv[3])
with kvcluster.connect(sys.argv[1], redis_url=sys.argv[2]) as cluster:
    print(cluster.route(request)[0].worker, cluster.pin(request, 0.01))
    print(cluster.prefetch(request, "b"), cluster.drain(node=0).left_bytes)
print({"ray", "torch"} & {*sys.modules})
"""


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield start


def pair(start, pages=20, **options):
    shards = start(pool_bytes=room_for(pages), **options)
    return shards, shards.attach("a", node=0), shards.attach("b", node=1)


def test_a_prefetched_prefix_loads_without_a_pull(start):
    shards, a, b = pair(start)
    request, kv = saved_prompt(a, 8)
    assert shards.prefetch(request, "b")
    eventually(lambda: shards.counters(1).get("prefetched_bytes") == 8 * TINY_PAGE_BYTES)
    assert shards.leases(1) == 0
    shards.stop(0)
    assert checked_load(b, request, kv) == 128
    assert "pulled_bytes.tcp" not in b.stats()


def test_every_rank_prefetches_and_keeps_even_replicated_pages(start):
    shards = start(nodes=4, model=model_with(mla(0)), tensor_parallel=2)
    ranks = [shards.attach("ab"[n // 2], node=n, rank=Rank(tp=2, tp_rank=n % 2)) for n in range(4)]
    request, kv = saved_prompt(ranks[0], 8)
    ranks[1].save(request, kv)
    shards.prefetch(request, "b")
    eventually(lambda: all(shards.counters(n).get("prefetches") for n in (2, 3)))
    assert [checked_load(each, request, kv) for each in ranks[2:]] == [128, 128]
    assert not any("pulled_bytes.tcp" in each.stats() for each in ranks)


def test_a_prefetch_that_cannot_be_sent_is_false_and_counted(start):
    shards, _, _ = pair(start)
    assert not shards.prefetch(fresh_request(40), "nobody")
    assert not shards.prefetch(Request([5000] * 40), "a")
    assert shards.stats()["failed_prefetches"] == 1
    assert sum(n for name, n in shards.stats().items() if name.startswith("uncacheable")) == 1


def test_a_letter_that_is_not_an_order_is_counted_and_the_next_is_served(start):
    shards, a, _ = pair(start)
    shards._mail.mail.post([(shards.shards[0].describe().incarnation, b"\x80\x04 not an order")])
    assert shards.pin(saved_prompt(a, 2)[0], 60) == 32
    assert shards.counters(0)["failed_orders"] == 1


@pytest.mark.parametrize("host_pages", [None, 24])
@pytest.mark.parametrize("last_ttl_s", [0, 0.05])
def test_a_pin_outlasts_a_flood_until_its_time_is_up(start, host_pages, last_ttl_s):
    shards, a, _ = pair(start, host_bytes=host_pages and room_for(host_pages))
    request, kv = saved_prompt(a, 8)
    assert shards.pin(request, 600) == 128
    for _ in range(8):
        saved_prompt(a, 10)
    assert checked_load(a, request, kv) == 128
    assert shards.shards[0].describe().stats.pinned_bytes == 8 * TINY_PAGE_BYTES

    shards.pin(request, last_ttl_s)
    eventually(lambda: not shards.leases(0))
    eventually(lambda: saved_prompt(a, 10) and not shards.lookup(request).tokens)


def test_pins_take_at_most_half_a_pool_and_end_with_an_invalidation(start):
    shards, a, _ = pair(start)
    first, second = saved_prompt(a, 8)[0], saved_prompt(a, 8)[0]
    assert (shards.pin(first, 600), shards.pin(second, 600)) == (128, 32)
    shards.invalidate(salt=first.salt)
    assert (shards.pin(first, 600), shards.pin(second, 600)) == (0, 128)


def test_a_prompt_that_ends_with_a_block_is_pinned_whole_with_its_state(start):
    shards = start(model=model_with(full(0), recurrent(1)))
    a, request = shards.attach("a", node=0), fresh_request(4 * BLOCK)
    for tokens in (48, 64):
        a.save(request, random_kv(a, tokens), tokens=tokens)
    assert shards.pin(request, 600) == 64
    stats = shards.shards[0].describe().stats
    assert stats.pinned_bytes == stats.used_bytes


@pytest.mark.parametrize("host_pages", [None, 40])
def test_a_drained_shard_hands_all_over_and_takes_no_more(start, host_pages):
    shards, a, b = pair(start, nodes=3, host_bytes=host_pages and room_for(host_pages))
    prompts = [saved_prompt(a, 6, seed) for seed in range(6 if host_pages else 3)]
    assert checked_load(b, *prompts[0]) == 96
    eventually(lambda: 1 in {holder.node for holder in shards.lookup(prompts[0][0]).holders})

    drained = shards.drain("node0-cpu0")

    assert (drained.shards, drained.left_bytes) == (("node0-cpu0",), 0)
    assert drained.moved_bytes == (len(prompts) - 1) * 6 * TINY_PAGE_BYTES
    assert [each["draining"] for each in shards.status()["shards"]] == [True, False, False]
    assert [each.worker for each in shards.route(prompts[1][0])] == ["b"]
    assert a.save(fresh_request(33), random_kv(a, 32)) == 0
    theirs = saved_prompt(b, 2)
    assert checked_load(a, *theirs) == 32
    assert [holder.node for holder in shards.lookup(theirs[0]).holders] == [1]
    shards.stop(0)
    assert [checked_load(b, *each) for each in prompts[:3]] == [96] * 3


def test_a_pin_moves_with_a_drain(start):
    shards, a, b = pair(start)
    request, kv = saved_prompt(a, 8)
    shards.pin(request, 600)
    assert shards.drain(node=0).left_bytes == 0
    shards.stop(0)
    for _ in range(4):
        saved_prompt(b, 10)
    assert checked_load(b, request, kv) == 128


def test_what_no_peer_can_take_is_reported_and_a_drain_can_be_undone(start):
    shards, a, _ = pair(start)
    shards.drain(node=1)
    request, kv = saved_prompt(a, 8)
    drained = shards.drain(node=0)
    assert (drained.moved_bytes, drained.left_bytes) == (0, 8 * TINY_PAGE_BYTES)
    assert checked_load(a, request, kv) == 128
    assert len(shards.route(request)) == 2
    shards.undrain(node=0)
    assert checked_load(a, *saved_prompt(a, 2)) == 32


def test_a_drain_of_a_shard_that_dies_raises(start):
    shards, a, _ = pair(start)
    saved_prompt(a, 2)

    def die(method, *_):
        if method == "accept_spill" and 0 in shards.shards:
            shards.stop(0)
            eventually(lambda: not shards.shards)  # no answer, for as long as the test runs

    shards.before_peer_call = die
    with pytest.raises(UnavailableError, match="node0-cpu0 has gone"):
        shards.drain(node=0)


def test_mistakes_name_the_argument(start):
    shards = start(nodes=1)
    for ttl_s in (-1, float("nan"), float("inf"), "5", True):
        with pytest.raises(ConfigError, match="ttl_s"):
            shards.pin(fresh_request(40), ttl_s)
    for arguments in ({}, {"shard": 0}, {"shard": "node0-cpu0", "node": 0}, {"node": "0"}):
        with pytest.raises(ConfigError, match="either a shard's name"):
            shards.drain(**arguments)
    with pytest.raises(DeploymentError, match="no live shard is on node 7; live: node0-cpu0"):
        shards.drain(node=7)


def test_a_scheduler_needs_only_redis(start):
    shards, a, b = pair(start)
    request, kv = saved_prompt(a, 8)
    command = [sys.executable, "-c", SCHEDULER, shards.name, shards.redis_url, request.salt]
    assert subprocess.check_output(command, text=True).split() == ["a", "128", "True", "0", "set()"]
    shards.stop(0)
    assert checked_load(b, request, kv) == 128


def test_on_ray_a_node_drains_into_the_other(cluster):
    with cluster.attach("a", node=0) as a, cluster.attach("b", node=1) as b:
        request, kv = saved_prompt(a, 8)
        try:
            assert len(cluster.drain(node=0).shards) == 2
            assert 1 in {holder.node for holder in cluster.lookup(request).holders}
        finally:
            cluster.undrain(node=0)
        with b.hold(request) as hit:
            assert "tcp" not in hit.pulled_bytes
        assert checked_load(b, request, kv) == 128
