"""Requests that look alike but have different KV, and weights that change."""

import dataclasses
import time

import pytest

from kvcluster import Media, Request
from kvcluster.client import worker as worker_module
from kvcluster.copy import engine_copy
from kvcluster.errors import ConfigError, MismatchError
from kvcluster.transport.tcp.client import TcpTransport
from tests.builders import (
    eventually,
    fresh_request,
    kv_bytes,
    model_with,
    random_kv,
    tiny_model,
    windowed,
)
from tests.in_process import InProcessCluster
from tests.redis_process import RedisProcess

TOKENS = list(range(65))


@pytest.fixture
def shards(redis_server):
    with InProcessCluster(redis_server.url) as running:
        yield running


@pytest.fixture
def a(shards):
    return shards.attach("a", node=0)


@pytest.fixture
def b(shards):
    return shards.attach("b", node=1)


def hit(worker, request):
    return worker.load(request, worker.empty_kv(64))


def save(worker, request):
    return worker.save(request, random_kv(worker, 64))


def test_the_base_model_and_two_adapters_miss_three_times(a, b):
    requests = [Request(TOKENS, lora=lora) for lora in (None, "digest-a", "digest-b")]
    for seed, request in enumerate(requests):
        assert hit(b, request) == 0
        a.save(request, random_kv(a, 64, seed))
    for seed, request in enumerate(requests):
        loaded = b.empty_kv(64)
        assert b.load(request, loaded) == 64
        assert kv_bytes(loaded, 64) == kv_bytes(random_kv(a, 64, seed), 64)


def test_two_images_behind_the_same_tokens_share_only_the_blocks_before(a, b):
    cat, dog = (Request(TOKENS, media=[Media(name, runs=[(40, 10)])]) for name in ("cat", "dog"))
    save(a, cat)
    assert (hit(b, dog), hit(b, cat)) == (32, 64)


def test_broken_media_affects_only_its_own_request(shards, a):
    good, broken = Request(TOKENS), Request(TOKENS, media=[Media("", runs=[(60, 99)])])
    assert [save(a, good), save(a, broken), hit(a, broken), hit(a, good)] == [64, 0, 0, 64]
    assert shards.lookup(broken).reason


def test_new_weights_never_hit_what_the_old_ones_go_on_saving(shards, b):
    updated, request = shards.attach("a", node=0, weights="v2"), Request(TOKENS)
    save(b, request)
    assert (hit(updated, request), hit(b, request)) == (0, 64)
    assert [shards.lookup(request, worker=name).tokens for name in "ab"] == [0, 64]


@pytest.mark.parametrize(
    ("selector", "hits"),
    [
        ({"weights": "v1"}, [0, 0, 0, 0, 64]),
        ({"lora": "x"}, [64, 0, 64, 0, 0]),
        ({"salt": "s"}, [64, 64, 0, 0, 0]),
        ({"weights": "v1", "lora": "x", "salt": "s"}, [64, 64, 64, 0, 64]),
    ],
)
def test_invalidate_drops_what_matches_on_every_shard(shards, a, b, selector, hits):
    newer = shards.attach("c", node=0, model=tiny_model("v2"))
    requests = [
        Request(TOKENS, lora=lora, salt=salt) for salt in (None, "s") for lora in (None, "x")
    ]
    for request in requests:
        save(a, request)
        hit(b, request)
    save(newer, requests[3])
    assert shards.invalidate(**selector) == 8 * hits[:4].count(0) + 4 * hits[4:].count(0)
    assert [shards.lookup(request, worker="a").tokens for request in requests] == hits[:4]
    assert [*(hit(b, request) for request in requests), hit(newer, requests[3])] == hits
    assert save(a, requests[3]) == hit(b, requests[3]) == 64


@pytest.mark.parametrize(
    ("module", "step"), [(worker_module, "SavePlan"), (engine_copy, "copy_pages")]
)
def test_a_save_in_flight_stays_unreachable(shards, a, monkeypatch, module, step):
    request, real = fresh_request(65), getattr(module, step)
    with monkeypatch.context() as patch:
        patch.setattr(
            module, step, lambda *p, **k: (shards.invalidate(weights="v1"), real(*p, **k))[1]
        )
        assert save(a, request) == 0
    assert (hit(a, request), shards.shards[0].describe().stats.used_bytes) == (0, 0)


def test_a_pull_in_flight_stays_unreachable(shards, a, b, monkeypatch):
    request, real = fresh_request(65), TcpTransport.read
    save(a, request)
    monkeypatch.setattr(
        TcpTransport, "read", lambda *p: (real(*p), shards.invalidate(weights="v1"))
    )
    assert [hit(b, request), hit(b, request)] == [0, 0]
    eventually(lambda: not shards.shards[1].describe().stats.used_bytes)


def test_a_load_in_flight_fails(shards, a):
    request = fresh_request(65)
    save(a, request)
    with a.hold(request) as held:
        shards.invalidate(salt=request.salt)
        assert (held.tokens, held.read(a.empty_kv(64))) == (64, 0)


def test_invalidate_does_not_need_redis(tmp_path):
    with RedisProcess(tmp_path) as server, InProcessCluster(server.url) as shards:
        a, request = shards.attach("a"), fresh_request(65)
        save(a, request)
        server.stop()
        assert (shards.invalidate(weights="v1"), hit(a, request)) == (4, 0)


def test_invalidate_across_ray_nodes(cluster):
    request = dataclasses.replace(fresh_request(65), lora="stale")
    with cluster.attach("a", node=0) as a, cluster.attach("b", node=1) as b:
        assert save(a, request) == hit(b, request) == 64
        assert cluster.invalidate(lora="stale") == 8
        assert (hit(a, request), hit(b, request), cluster.lookup(request).tokens) == (0, 0, 0)
    with pytest.raises(ConfigError, match="weights, lora or salt"):
        cluster.invalidate()


def test_a_request_that_began_before_cannot_put_its_prefix_back(shards, a):
    request, kv = fresh_request(65), a.empty_kv(64)
    save(a, request)
    since = time.monotonic()
    assert a.load(request, kv) == 64
    shards.invalidate(salt=request.salt)
    assert (a.save(request, kv, since=since), hit(a, request)) == (0, 0)


def test_text_under_a_run_that_is_too_long_still_counts(shards):
    model = dataclasses.replace(tiny_model(), placeholder_tokens=(999,))
    worker = shards.attach("vision", model=model)
    first, second = (
        Request([999, 999, text, *TOKENS[3:]], media=[Media("cat", [(0, 3)])]) for text in (5, 6)
    )
    save(worker, first)
    assert (hit(worker, second), hit(worker, first)) == (0, 64)


def test_a_cropped_window_is_never_taken_for_the_prompts_start(redis_server):
    with InProcessCluster(redis_server.url, model=model_with(windowed(0, window=33))) as shards:
        a, request = shards.attach("a"), fresh_request(97)
        last = random_kv(a, 32)
        with pytest.raises(MismatchError, match="tokens="):
            a.save(request, last)
        assert a.save(request, last, tokens=96) == shards.lookup(request).tokens == 96
        with a.hold(request) as held:
            loaded = held.empty_kv()
            assert held.read(loaded) == 96
        assert kv_bytes(loaded, 32) == kv_bytes(last, 32)
