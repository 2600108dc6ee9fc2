"""The driver API on real Ray nodes and Redis."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvcluster import PagedKV, Request
from kvcluster.errors import DeploymentError, MismatchError, PoolError
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    eventually,
    fresh_request,
    kv_bytes,
    random_kv,
    tiny_model,
)


@pytest.fixture
def a(cluster):
    with cluster.attach("a", node=0, shard=0) as worker:
        yield worker


@pytest.fixture
def b(cluster):
    with cluster.attach("b", node=1, shard=0) as worker:
        yield worker


@pytest.mark.parametrize(
    ("node", "shard", "transport"), [(0, 0, None), (0, 1, "mapped"), (1, 0, "tcp")]
)
def test_bytes_arrive_exactly_by_the_right_transport(cluster, a, node, shard, transport):
    request, kv = fresh_request(1000), random_kv(a, 1000)
    assert a.save(request, kv) == cluster.lookup(request).tokens == 992
    with cluster.attach("reader", node=node, shard=shard) as reader, reader.hold(request) as hit:
        loaded = reader.empty_kv(1000)
        assert hit.read(loaded) == 992
    assert hit.pulled_bytes == ({transport: 62 * TINY_PAGE_BYTES} if transport else {})
    assert kv_bytes(loaded, 992) == kv_bytes(kv, 992)
    assert not any(tensor[992:].any() for layer in loaded for tensor in layer)


def test_a_prompt_whose_keys_take_several_of_rays_arguments_is_pulled(a, b):
    num_tokens = 1900 * BLOCK
    request, kv = fresh_request(num_tokens + 1), random_kv(a, num_tokens)
    assert a.save(request, kv) == num_tokens
    loaded = b.empty_kv(num_tokens)
    assert b.load(request, loaded) == num_tokens
    assert kv_bytes(loaded, num_tokens) == kv_bytes(kv, num_tokens)


@pytest.mark.parametrize(("length", "hit"), [(0, 0), (1, 0), (15, 0), (16, 0), (17, 16), (32, 16)])
def test_the_last_token_is_always_left_to_compute(cluster, a, b, length, hit):
    request = fresh_request(length)
    assert a.save(request, random_kv(a, length)) == length // BLOCK * BLOCK
    assert cluster.lookup(request).tokens == b.load(request, b.empty_kv(length)) == hit


def test_a_load_fills_only_the_named_blocks_of_a_paged_cache(a, b):
    request, kv = fresh_request(49), random_kv(a, 48)
    a.save(request, kv)
    cache = torch.zeros(2, 2, 8, BLOCK, 2, 8, dtype=torch.bfloat16)
    assert b.load(request, PagedKV(cache, [5, 0, 3, 7])) == 48
    assert kv_bytes(cache[:, :, [5, 0, 3]].flatten(2, 3), 48) == kv_bytes(kv, 48)
    assert not cache[:, :, [1, 2, 4, 6, 7]].any()


def test_another_salt_weights_or_dtype_misses(cluster, a, b):
    request = fresh_request(40)
    a.save(request, random_kv(a, 40))
    assert b.load(Request(request.tokens, salt="other"), b.empty_kv(40)) == 0
    for options in ({"weights": "v2"}, {"model": tiny_model(dtype="float16")}):
        with cluster.attach("other", node=0, shard=0, **options) as other:
            assert other.load(request, other.empty_kv(40)) == 0
            assert cluster.lookup(request, worker="other").tokens == 0
            assert cluster.lookup(request, worker="b").tokens == 32
            assert [holder.workers for holder in cluster.lookup(request).holders] == [("a",)]


def test_two_nodes_pull_from_each_other_at_once(a, b):
    def exchange(seed):
        writer, reader = (a, b) if seed % 2 else (b, a)
        request, kv = fresh_request(321), random_kv(writer, 320, seed)
        writer.save(request, kv)
        loaded = reader.empty_kv(320)
        return reader.load(request, loaded), kv_bytes(loaded, 320) == kv_bytes(kv, 320)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(exchange, range(20))) == [(320, True)] * 20


def test_lookups_and_unread_holds_leave_no_lease(cluster, a, b):
    request = fresh_request(64)
    a.save(request, random_kv(a, 64))
    assert {cluster.lookup(request).tokens for _ in range(1000)} == {48}
    with b.hold(request):
        eventually(lambda: any(shard["leases"] for shard in cluster.status()["shards"]))
    # Sooner than `lease_s`, when a leaked lease would go too.
    eventually(lambda: not any(shard["leases"] for shard in cluster.status()["shards"]), 20)


def test_a_bad_request_is_a_counted_miss(cluster, a):
    bad = Request([5000] * 40)
    assert (a.save(bad, random_kv(a, 40)), a.load(bad, a.empty_kv(40))) == (0, 0)
    assert a.stats()["uncacheable.token"] == 2
    assert "vocabulary" in cluster.lookup(bad).reason


def test_mistakes_raise_and_name_the_cause(cluster, a):
    with pytest.raises(MismatchError, match="layers"):
        a.save(fresh_request(16), a.empty_kv(16)[:1])
    with pytest.raises(PoolError, match="holds no page of 'full'"):
        cluster.attach("wide", node=0, model=tiny_model(hidden_size=1 << 20))
    with pytest.raises(DeploymentError, match="node=7"):
        cluster.attach("far", node=7)


def test_status_lists_a_worker_as_given_until_it_closes(cluster):
    name, labels = "gpu [bold]: *é*\n", {"zone": '"{a}"'}
    with cluster.attach(name, node=1, shard=1, endpoint="http://b", labels=labels):
        (worker,) = (each for each in cluster.status()["workers"] if each["name"] == name)
    assert (worker["endpoint"], worker["labels"], worker["shards"]) == (
        "http://b",
        labels,
        ["node1-cpu1"],
    )
    eventually(lambda: name not in [each["name"] for each in cluster.status()["workers"]])
