"""Real shards as one cache."""

import threading

import pytest

from kvcluster.errors import UnavailableError
from kvcluster.shard.read_leases import ReadLeases
from tests.builders import (
    TINY_PAGE_BYTES,
    checked_load,
    eventually,
    fresh_request,
    random_kv,
    saved_prompt,
    tiny_model,
)
from tests.in_process import room_for, starting


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield lambda **options: start(
            pool_bytes=room_for(16), cache={"spill": True, "eviction": "lru"}, **options
        )


def holders(shards, request):
    found = shards.lookup(request)
    return sorted({each.node for each in found.holders if each.tokens == found.tokens})


def spare_pages(shards, node):
    return shards.tiers(node)[0].spare_bytes // TINY_PAGE_BYTES


def test_a_spare_copy_goes_before_an_older_last_copy(redis_server):
    with starting(redis_server.url) as start:
        shards = start(pool_bytes=room_for(8))
        a, b = shards.attach("a", node=0), shards.attach("b", node=1)
        older, shared = saved_prompt(a, 4), saved_prompt(a, 4, seed=1)
        checked_load(b, *shared)
        eventually(lambda: spare_pages(shards, 0) == 4 and holders(shards, shared[0]) == [0, 1])
        saved_prompt(a, 4)
        assert (holders(shards, older[0]), holders(shards, shared[0])) == ([0], [1])


def test_a_hot_prefix_spreads_and_stays_with_its_first_holder(start):
    shards = start(nodes=3, one_node=True)
    a, b, c = (shards.attach(name, node=n) for n, name in enumerate("abc"))
    request, kv = saved_prompt(a, 4)
    checked_load(b, request, kv)
    eventually(lambda: spare_pages(shards, 0) == 4)
    shards.stop(1)
    checked_load(c, request, kv)
    eventually(lambda: spare_pages(shards, 0) == 0 and holders(shards, request) == [0, 2])
    assert spare_pages(shards, 2) == 0


def test_shards_with_no_engine_add_their_capacity(start):
    shards = start(nodes=3)
    a, prompts = shards.attach("a", node=0), []
    for seed in range(10):
        prompts.append(saved_prompt(a, 4, seed))
        eventually(lambda: seed < 3 or spare_pages(shards, 0) == 4)  # noqa: B023
    assert [shards.lookup(request).tokens for request, _ in prompts] == [64] * 10
    assert shards.counters(0)["spilled_bytes"] == 7 * 4 * TINY_PAGE_BYTES
    assert checked_load(a, *prompts[0]) == 64


def test_a_shard_hears_peers_in_turn_and_forgets_those_that_take_nothing(start, monkeypatch):
    monkeypatch.setattr("kvcluster.store.neighbours._ASKED_PER_BEAT", 1)
    shards = start(nodes=4)
    gossiper = shards.shards[0].gossiper
    eventually(lambda: len(gossiper.latest) == 3)
    shards.stop(1)
    shards.drain(node=2)
    eventually(lambda: list(gossiper.latest) == [shards.shards[3].describe().incarnation])


def test_a_host_tier_spills_into_the_peers_host_tier(start):
    shards = start(host_bytes=room_for(32))
    a = shards.attach("a", node=0)
    first = saved_prompt(a, 4, seed=1)
    # These fill the host tier's headroom, but evict nothing.
    for _ in range(6):
        saved_prompt(a, 6)
    eventually(lambda: 1 in holders(shards, first[0]))
    assert shards.counters(0)["host_evictions"] == 0
    eventually(lambda: not shards.leases(1))
    pool, host = shards.tiers(1)
    assert (pool.num_pages, host.num_pages >= 4) == (0, True)
    shards.stop(0)
    assert checked_load(shards.attach("b", node=1), *first) == 64


@pytest.mark.parametrize("moment", ["accept_spill", "begin_read", "close_range"])
def test_an_invalidation_voids_a_spill(start, moment, monkeypatch):
    shards = start(one_node=True)
    a, invalidated = shards.attach("a", node=0), []
    request, _ = saved_prompt(a, 4)

    def invalidate(method, *_):
        if method == moment and not invalidated:
            invalidated.append(shards.invalidate(salt=request.salt))

    shards.before_peer_call, close_range = invalidate, ReadLeases.close_range
    monkeypatch.setattr(
        ReadLeases, "close_range", lambda *a: (invalidate("close_range"), close_range(*a))[1]
    )
    for _ in range(3):
        saved_prompt(a, 4)
    assert eventually(lambda: invalidated) == [4]
    eventually(lambda: not shards.leases(0) and not shards.leases(1))
    assert shards.invalidate(salt=request.salt) == 0


def test_a_peer_that_fails_a_spill_costs_no_page_and_no_lease(start):
    shards = start()
    a = shards.attach("a", node=0)

    def fail(*_):
        raise UnavailableError("the actor is dead")

    shards.before_peer_call = fail
    prompts = [saved_prompt(a, 4, seed) for seed in range(4)]
    eventually(lambda: shards.counters(0).get("failed_spills"))
    assert (spare_pages(shards, 0), shards.leases(0)) == (0, 0)
    assert [checked_load(a, *each) for each in prompts] == [64] * 4
    shards.before_peer_call = lambda *_: None
    eventually(lambda: shards.counters(0).get("spilled_bytes"))


def test_a_burst_of_saves_is_spilled_rather_than_lost(redis_server):
    model, tokens = tiny_model(num_hidden_layers=16), 512  # 512 KiB a prompt
    with starting(redis_server.url) as start:
        shards = start(model=model, pool_bytes=20 << 20, cache={"spill": True})
        a = shards.attach("a", node=0)
        eventually(lambda: shards.shards[0].gossiper.latest)
        kv, requests = random_kv(a, tokens), [fresh_request(tokens + 1) for _ in range(64)]
        assert [a.save(request, kv) for request in requests] == [tokens] * 64
        eventually(lambda: not shards.leases(0) and not shards.leases(1))
        assert sum(shards.lookup(each).tokens == tokens for each in requests) >= 58


def test_a_frozen_peer_does_not_stop_saves(start):
    shards, thawed = start(timeouts={"call_s": 2}), threading.Event()
    a = shards.attach("a", node=0)
    eventually(lambda: shards.shards[0].gossiper.latest)
    shards.before_peer_call = lambda *_: thawed.wait()
    prompts = [saved_prompt(a, 4, seed) for seed in range(12)]
    assert [checked_load(a, *each) for each in prompts[-4:]] == [64] * 4
    thawed.set()
