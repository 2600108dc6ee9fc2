"""The index refills unaided, whatever happens to Redis."""

import threading
import time

import pytest

import kvcluster
from benchmarks.soak_gauges import index_entries
from kvcluster import Lookup
from kvcluster.client.adapters import ClusterControls
from kvcluster.index.redis.blocks import RedisBlocks
from kvcluster.index.redis.membership import RedisMembership
from kvcluster.index.sweeper import Sweeper
from kvcluster.shard import publisher
from kvcluster.shard.contents import Contents
from kvcluster.shard.shard import Shard
from tests.builders import TINY_PAGE_BYTES, eventually, fresh_request, random_kv
from tests.in_process import InProcessCluster
from tests.redis_process import RedisProcess


@pytest.fixture
def server(tmp_path):
    with RedisProcess(tmp_path) as running:
        yield running


@pytest.fixture
def shards(server):
    with InProcessCluster(server.url, pool_bytes=6 * TINY_PAGE_BYTES) as running:
        yield running


def saved(worker):
    request = fresh_request(65)
    assert worker.save(request, random_kv(worker, 64)) == 64
    return request


def test_a_shard_counts_as_serving_only_once_its_model_is_listed(server, monkeypatch):
    is_beating, heartbeat, adopt = threading.Event(), RedisMembership.join, Contents.prepare

    def slow_heartbeat(*arguments):
        is_beating.set()
        time.sleep(0.2)
        return heartbeat(*arguments)

    monkeypatch.setattr(RedisMembership, "join", slow_heartbeat)
    monkeypatch.setattr(Contents, "prepare", lambda *given: is_beating.wait() and adopt(*given))
    with InProcessCluster(server.url, nodes=1, timeouts={"heartbeat_s": 60}) as shards:
        assert shards.status()["model"] == shards.geometry.model.name


def test_a_shard_that_has_yet_to_hear_of_the_model_takes_an_engine(server, shards, monkeypatch):
    shards.stop(1)
    monkeypatch.setattr(Shard, "adopt", lambda *_: None)
    shards.start(1)
    with kvcluster.connect(shards.name, redis_url=server.url) as other:
        saved(other.attach("b", node=1))


def test_after_a_flush(server, shards):
    request = saved(shards.attach("a", node=0))
    server.client.flushall()
    eventually(lambda: shards.lookup(request).tokens == 64)
    assert shards.counters(0)["index_rebuilds"] == 1


@pytest.mark.parametrize("part", ["blocks:*", "records", "lives", "expiry", "changes"])
def test_after_redis_evicts_one_part(server, shards, part):
    request = saved(shards.attach("a", node=0))
    server.client.delete(*server.client.keys(f"kvcluster:*:{part}"))
    eventually(lambda: any(shards.counters(node).get("index_rebuilds") for node in (0, 1)))
    eventually(lambda: len(shards.status()["shards"]) == 2 and shards.lookup(request).tokens == 64)


def test_an_entry_that_redis_has_evicted_is_sent_again_in_time(server, monkeypatch):
    monkeypatch.setattr(publisher, "_REPEAT_S", 0.1)
    with InProcessCluster(server.url, nodes=1) as shards:
        request = saved(shards.attach("a"))
        [key] = (each for each in server.client.keys("*:blocks:*") if not each.endswith(b"{0}"))
        server.client.delete(key)
        eventually(lambda: shards.lookup(request).tokens == 64)
        assert "index_rebuilds" not in shards.counters(0)


@pytest.mark.parametrize("node", [0, 1])
def test_what_a_shard_that_has_gone_listed_is_swept(server, shards, node):
    kept = saved(shards.attach("a", node=1 - node))
    with shards.attach("b", node=node) as worker:
        saved(worker)
    assert index_entries(server.client) == 8
    shards.stop(node)
    eventually(lambda: index_entries(server.client) == 4)
    assert shards.lookup(kept).tokens == 64


def test_local_hits_go_on_during_an_outage(server, shards):
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    server.stop()
    request = saved(a)
    assert (a.load(request, a.empty_kv(64)), b.load(request, b.empty_kv(64))) == (64, 0)
    assert b.stats()["failed_pulls.index"] == 1
    assert "Redis at" in shards.lookup(request).reason
    server.start()
    eventually(lambda: b.load(request, b.empty_kv(64)) == 64)


def test_after_a_rollback_evicted_pages_are_not_listed(server, shards):
    a = shards.attach("a", node=0)
    evicted = saved(a)
    server.client.save()
    kept = saved(a)
    server.stop()
    server.start()
    eventually(lambda: shards.lookup(kept).tokens == 64)
    assert shards.lookup(evicted).tokens == 0


def test_explain_does_not_count_entries_of_an_earlier_term(server, shards, monkeypatch):
    monkeypatch.setattr(Sweeper, "step", lambda *_: None)
    a = shards.attach("a", node=0)
    evicted = saved(a)
    server.client.save()
    kept = saved(a)
    server.stop()
    server.start()
    eventually(lambda: shards.lookup(kept).tokens == 64)
    explainer = ClusterControls(shards).explainer()
    assert explainer.explain(evicted, None).cached_tokens == 0


def test_after_redis_was_full(server, shards):
    a = shards.attach("a", node=0)
    server.client.config_set("maxmemory", 1)
    request = saved(a)
    assert a.load(request, a.empty_kv(64)) == 64
    assert shards.lookup(request) == Lookup()
    shards.attach("b", node=1)
    eventually(lambda: len(shards.status()["workers"]) == 2)
    server.client.config_set("maxmemory", 0)
    eventually(lambda: shards.lookup(request).tokens == 64)


def test_a_full_redis_still_hears_of_evictions(server, shards):
    a = shards.attach("a", node=0)
    evicted = saved(a)
    server.client.config_set("maxmemory", 1)
    a.save(fresh_request(16), random_kv(a, 16))
    eventually(lambda: shards.shards[0].publisher.failure)
    kept = saved(a)
    eventually(lambda: not index_entries(server.client))
    server.client.config_set("maxmemory", 0)
    eventually(lambda: shards.lookup(kept).tokens == 64)
    assert shards.lookup(evicted).tokens == 0


def test_a_save_waits_for_its_own_pages_but_not_for_a_long_list_of_evictions(server, monkeypatch):
    monkeypatch.setattr(publisher, "_BATCH_ENTRIES", 1)
    resume, write = threading.Event(), RedisBlocks.write

    def hold_removals(blocks, writer, writes):
        assert writes[0].value or resume.wait(60)
        return write(blocks, writer, writes)

    monkeypatch.setattr(RedisBlocks, "write", hold_removals)
    timeouts = {"index_s": 60, "call_s": 120, "heartbeat_s": 60}
    with InProcessCluster(server.url, 1, 6 * TINY_PAGE_BYTES, timeouts=timeouts) as shards:
        a = shards.attach("a")
        evicted, kept = saved(a), saved(a)
        assert [shards.lookup(each).tokens for each in (evicted, kept)] == [64, 64]
        resume.set()
        eventually(lambda: not shards.lookup(evicted).tokens)
