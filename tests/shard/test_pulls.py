import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvcluster.errors import UnavailableError
from kvcluster.shard.read_leases import ReadLeases
from kvcluster.shard.remote_read import Holder
from kvcluster.shard.search import Search
from kvcluster.transport.tcp.client import TcpTransport
from tests.builders import TINY_PAGE_BYTES, eventually, fresh_request, kv_bytes, random_kv
from tests.in_process import InProcessCluster

TEN_PAGES = 12 * TINY_PAGE_BYTES  # with the sink and the padding


@pytest.fixture
def shards(redis_server):
    with InProcessCluster(redis_server.url, nodes=3, pool_bytes=TEN_PAGES) as running:
        yield running
        eventually(lambda: not any(map(running.leases, running.shards)))


@pytest.fixture
def workers(shards):
    return [shards.attach(name, node=node) for node, name in enumerate("abc")]


def load(worker, request, kv):
    """The tokens loaded, having checked their bytes."""
    loaded = worker.empty_kv(len(request.tokens))
    num_tokens = worker.load(request, loaded)
    assert kv_bytes(loaded, num_tokens) == kv_bytes(kv, num_tokens)
    return num_tokens


def flood(worker, num_blocks=10):
    worker.save(fresh_request(16 * num_blocks), random_kv(worker, 16 * num_blocks, seed=99))


def once_before(shards, method, action):
    pending = [action]

    def hook(called, *_):
        if called == method and pending:
            pending.pop()()

    shards.before_peer_call = hook


def test_only_the_missing_tail_is_pulled(workers):
    a, b, _ = workers
    request, kv = fresh_request(129), random_kv(a, 128)
    a.save(request, kv)
    b.save(request, [[tensor[:48] for tensor in layer] for layer in kv])
    assert load(b, request, kv) == 128
    assert b.stats()["pulled_bytes.tcp"] == 5 * TINY_PAGE_BYTES


def test_lending_a_tail_does_not_make_it_outlive_its_prefix(shards, workers):
    a, b, _ = workers
    request, kv = fresh_request(129), random_kv(a, 128)
    a.save(request, kv)
    b.save(request, [[tensor[:48] for tensor in layer] for layer in kv])
    load(b, request, kv)
    shards.stop(1)
    flood(a, 6)
    assert load(a, request, kv) == 64


def test_the_owner_overrules_a_stale_hint_and_another_owner_serves(shards, workers):
    a, b, c = workers
    request, kv = fresh_request(129), random_kv(a, 128)
    a.save(request, kv)
    b.save(request, [[tensor[:96] for tensor in layer] for layer in kv])
    once_before(shards, "begin_read", lambda: flood(a, 8))
    assert load(c, request, kv) == 96
    assert shards.counters(2)["stale_hints"] == 1


@pytest.mark.parametrize("restart", [False, True])
def test_an_owner_that_dies_after_the_probe_is_a_counted_miss(shards, workers, restart):
    a, b, _ = workers
    request, kv = fresh_request(65), random_kv(a, 64)
    a.save(request, kv)
    once_before(shards, "begin_read", lambda: (shards.stop(0), restart and shards.start(0)))
    assert load(b, request, kv) == 0
    assert b.stats()["failed_pulls.peer"] == 1


def test_a_corrupt_transfer_is_discarded_and_its_slots_are_free(shards, workers, monkeypatch):
    a, b, _ = workers
    request, kv = fresh_request(65), random_kv(a, 64)
    a.save(request, kv)
    read = TcpTransport.read
    with monkeypatch.context() as patch:
        patch.setattr(TcpTransport, "read", lambda it, t: read(it, replace(t, keys=t.keys[::-1])))
        assert load(b, request, kv) == 0
    assert b.stats()["failed_pulls.checksum"] == 1
    assert shards.shards[1].describe().stats.used_bytes == 0
    assert load(b, request, kv) == 64


def test_a_hit_that_does_not_fit_beside_leased_pages_streams_and_evicts_nothing(shards, workers):
    a, b, _ = workers
    request, kv = fresh_request(129), random_kv(a, 128)
    a.save(request, kv)
    busy = fresh_request(7 * 16 + 1)
    flood(b, 3), b.save(busy, random_kv(b, 7 * 16))
    with b.hold(busy):
        assert load(b, request, kv) == 128
    assert shards.counters(1)["evictions"] == 0
    assert [load(b, request, kv), load(b, request, kv)] == [128, 128]
    assert b.stats()["pulled_bytes.tcp"] == 2 * 8 * TINY_PAGE_BYTES  # the second was kept


def test_concurrent_loads_of_one_prefix_share_one_pull(shards, workers):
    a, b, _ = workers
    request, kv = fresh_request(129), random_kv(a, 128)
    a.save(request, kv)
    once_before(shards, "begin_read", lambda: eventually(lambda: b.stats()["loads"] == 8))
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda _: load(b, request, kv), range(8))) == [128] * 8
    assert b.stats()["pulled_bytes.tcp"] == 8 * TINY_PAGE_BYTES


def test_pullers_spread_over_equal_owners(shards):
    owners = {shard.incarnation: Holder(shard.describe()) for shard in shards.shards.values()}
    reader = SimpleNamespace(keys=lambda _: [], tails=[None], tags=[])
    remotes, chosen = SimpleNamespace(speed_of=lambda _: 1e9), set()
    for number in range(200):
        own = SimpleNamespace(incarnation=b"%d" % number, placement=SimpleNamespace(node_id="far"))
        search = Search(own, remotes, reader, [], 1)
        search.holders = owners
        chosen.add(search.choose(dict.fromkeys(owners, 1)))
    assert chosen == set(owners)


def test_an_error_from_a_dead_neighbour_does_not_keep_its_pool_mapped(redis_server, monkeypatch):
    with InProcessCluster(redis_server.url, one_node=True) as shards:
        a, b = shards.attach("a", node=0), shards.attach("b", node=1)
        request, kv = fresh_request(65), random_kv(a, 64)
        a.save(request, kv)
        neighbours, mapped = shards.shards[1]._transports._all[0]._neighbours, []

        def die(*_):
            mapped.extend(weakref.ref(each.tiers[0]) for each in neighbours.values())
            shards.stop(0)
            raise UnavailableError("dead")

        monkeypatch.setattr(ReadLeases, "close_range", die)
        gc.disable()  # an error is often in a reference cycle, which keeps its traceback
        try:
            assert load(b, request, kv) == 0
            (memory,) = mapped
            eventually(lambda: memory() is None)
        finally:
            gc.enable()
