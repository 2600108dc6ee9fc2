import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcluster.copy import engine_copy
from kvcluster.errors import PoolError
from kvcluster.shard import mover
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    eventually,
    fresh_request,
    full,
    kv_bytes,
    model_with,
    random_kv,
    recurrent,
    windowed,
)
from tests.in_process import InProcessCluster
from tests.redis_process import RedisProcess
from tests.shard.test_pulls import flood, load


@contextlib.contextmanager
def tiered(url, pages=8, host_pages=64, **settings):
    pool_bytes, host_bytes = ((each + 2) * TINY_PAGE_BYTES for each in (pages, host_pages))
    with InProcessCluster(url, 2, pool_bytes, host_bytes=host_bytes, **settings) as shards:
        yield shards, shards.attach("a", node=0), shards.attach("b", node=1)
        eventually(lambda: not any(map(shards.leases, shards.shards)))


@pytest.fixture
def running(redis_server):
    with tiered(redis_server.url) as all_three:
        yield all_three


def saved(worker, num_blocks=4, seed=0):
    request, kv = fresh_request(BLOCK * num_blocks + 1), random_kv(worker, BLOCK * num_blocks, seed)
    assert worker.save(request, kv, tokens=BLOCK * num_blocks) == BLOCK * num_blocks
    return request, kv


def stats(shards, node=0):
    return shards.shards[node].describe().stats


def holders(shards, request):
    return {(each.tier, each.tokens) for each in shards.lookup(request).holders}


def test_four_times_the_pool_is_served_here_and_to_a_peer(running):
    shards, a, b = running
    prompts = [saved(a, seed=seed) for seed in range(8)]
    assert [load(b, *each) for each in prompts] == [64] * 8
    assert b.stats()["pulled_bytes.tcp"] == 32 * TINY_PAGE_BYTES
    assert "promoted_bytes" not in shards.counters(0)
    before = shards.tiers(0)[0]
    assert [load(a, *each) for each in prompts] == [64] * 8
    assert a.stats()["pulled_bytes.host"] == 24 * TINY_PAGE_BYTES
    assert shards.counters(0)["promoted_bytes"] == 24 * TINY_PAGE_BYTES
    assert shards.tiers(0)[0].num_evictions == before.num_evictions  # it read them in place
    assert "pulled_bytes.tcp" not in a.stats()
    shown = eventually(lambda: (s := shards.status()["shards"][0])["host"]["pages"] >= 28 and s)
    assert shown["host"]["sub_pools"] == {"full": shown["host"]["pages"] * TINY_PAGE_BYTES}
    assert shards.counters(0)["undemoted_evictions"] == 0


@pytest.mark.parametrize("pages", [16, 24])
def test_a_hybrid_models_working_set_is_served(redis_server, pages):
    model = model_with(full(0, 1), windowed(2), recurrent(3))
    with tiered(redis_server.url, pages, 16 * pages, model=model) as (shards, a, b):
        prompts = []
        while len(prompts) * (4 * TINY_PAGE_BYTES) < 4 * stats(shards).pool_bytes:
            prompts.append(saved(a, seed=len(prompts)))
        for worker in (b, a):
            for request, kv in prompts:
                loaded = worker.empty_kv(64)
                assert worker.load(request, loaded) == 64
                assert kv_bytes(loaded[:2] + loaded[3:], 64) == kv_bytes(kv[:2] + kv[3:], 64)
                tails = [[[each[-39:] for each in layers[2]]] for layers in (loaded, kv)]
                assert kv_bytes(tails[0], 39) == kv_bytes(tails[1], 39)
        assert "pulled_bytes.tcp" not in a.stats()
        assert all(stats(shards).host.sub_pools.values())


def test_a_burst_of_concurrent_saves_and_loads_loses_nothing(redis_server):
    with tiered(redis_server.url, 16, 256) as (shards, a, _), ThreadPoolExecutor(4) as threads:
        prompts = list(threads.map(lambda seed: saved(a, seed=seed), range(48)))
        assert list(threads.map(lambda each: load(a, *each), prompts)) == [64] * 48
        assert shards.counters(0)["undemoted_evictions"] == 0


def test_cold_pages_go_down_unasked_and_count_once(running):
    shards, a, _ = running
    request, _ = saved(a, 8)
    eventually(lambda: stats(shards).host.pages == 4)
    shards.shards[0].publisher.sync(wait=True)
    assert (stats(shards).pages, holders(shards, request)) == (8, {("host", 128)})
    flood(a, 8)
    assert holders(shards, request) == {("host", 128)}


@pytest.mark.parametrize("one_node", [False, True])
def test_a_peer_reads_both_tiers_and_never_by_tcp_within_a_node(redis_server, one_node):
    with tiered(redis_server.url, one_node=one_node) as (_, a, b):
        prompt, _ = saved(a, 6), saved(a, 5, seed=1)
        assert load(b, *prompt) == 96
        pulled = {name: count for name, count in b.stats().items() if "pulled" in name}
        assert pulled == {f"pulled_bytes.{'mapped' if one_node else 'tcp'}": 6 * TINY_PAGE_BYTES}
        assert load(a, *prompt) == 96
        assert a.stats()["pulled_bytes.host"] == 3 * TINY_PAGE_BYTES


def test_a_busy_pool_limits_neither_a_load_nor_a_save(running):
    _, a, _ = running
    prompt = saved(a, 8)
    busy, _ = saved(a, 5, seed=1)
    with a.hold(busy):
        assert load(a, *prompt) == 128
        assert load(a, *saved(a, 8, seed=2)) == 128


def test_a_prefetch_copies_up_what_fits_the_pool_and_keeps_the_rest_in_the_host_tier(running):
    shards, a, b = running
    short, long = saved(a), saved(a, 20, seed=1)
    flood(a, 8)
    shards.prefetch(short[0], "a"), shards.prefetch(long[0], "b")
    eventually(lambda: all(shards.counters(node).get("prefetches") for node in (0, 1)))
    with a.hold(short[0]) as near, b.hold(long[0]) as far:
        assert (near.tokens, near.pulled_bytes) == (64, {})
        assert (far.tokens, far.pulled_bytes) == (320, {"host": 20 * TINY_PAGE_BYTES})
    assert (load(a, *short), load(b, *long)) == (64, 320)


def test_saving_what_is_below_does_not_copy_it_down_again(running):
    shards, a, _ = running
    prompts = [saved(a, 8, seed) for seed in range(2)]
    for request, kv in prompts * 3:
        assert a.save(request, kv) == 128
    eventually(lambda: shards.counters(0)["demoted_bytes"] == 16 * TINY_PAGE_BYTES)
    assert load(a, *prompts[0]) == 128


def test_a_stuck_copy_does_not_stop_saves_and_is_discarded(redis_server, monkeypatch):
    entered, resume, copy = threading.Event(), threading.Event(), mover.copy_between
    monkeypatch.setattr(mover, "copy_between", lambda *a: (entered.set(), resume.wait(), copy(*a)))
    with tiered(redis_server.url, timeouts={"call_s": 2}) as (shards, a, _):
        lost = saved(a, 8)
        assert entered.wait(60)
        kept = saved(a, 8, seed=1)
        resume.set()
        assert (load(a, *lost), load(a, *kept)) == (0, 128)
        assert shards.counters(0)["undemoted_evictions"] == 8


def test_a_read_from_the_host_tier_that_is_invalidated_meanwhile_is_a_miss(running, monkeypatch):
    shards, a, _ = running
    prompt, copy = saved(a, 20), engine_copy.copy_pages
    monkeypatch.setattr(
        engine_copy,
        "copy_pages",
        lambda *given, **options: (copy(*given, **options), shards.invalidate(salt=prompt[0].salt)),
    )
    assert load(a, *prompt) == 0
    assert a.stats()["failed_loads.lease"] == 1


def test_both_tiers_are_listed_again_after_a_flush(tmp_path):
    with RedisProcess(tmp_path) as server, tiered(server.url) as (shards, a, b):
        requests = [saved(a, 8, seed)[0] for seed in range(2)]
        a.close(), b.close()
        server.client.flushall()
        eventually(lambda: [shards.lookup(each).tokens for each in requests] == [128, 128])
        assert shards.counters(0)["index_rebuilds"] == 1


def test_a_profile_with_pages_only_below_is_still_stored(running):
    shards, a, b = running
    request, _ = saved(a)
    with shards.attach("other", node=0, weights="v2") as other:
        flood(other, 8)
    a.close(), b.close()
    assert shards.lookup(request).tokens == 64


@pytest.mark.parametrize(
    ("host_bytes", "message"),
    [(1 << 50, r"host tier of 1024 TiB .* has .* free"), (100, "pool.host_size: no room")],
)
def test_a_host_tier_that_cannot_work_is_refused(redis_server, host_bytes, message):
    with (
        pytest.raises(PoolError, match=message),
        InProcessCluster(redis_server.url, 0, host_bytes=host_bytes) as shards,
    ):
        shards.start(0)
