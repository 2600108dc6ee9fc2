"""Parallel engines on real shards."""

import contextlib
import os
import signal

import psutil
import pytest
import torch

import kvcluster
from kvcluster import Rank, Request
from tests.builders import eventually, fresh_request, full, kv_bytes, mla, model_with, random_kv
from tests.in_process import InProcessCluster
from tests.redis_process import RedisProcess


def four_shards(model):
    config = {"pool": {"size": "256KiB", "device": "cpu"}, "placement": {"shards_per_node": 2}}
    return kvcluster.local(
        model, nodes=2, config=config | {"tensor_parallel": 2, "cache": {"spill": False}}
    )


def engine(cluster, name, node):
    return [
        cluster.attach(name, node=node, shard=r.tp_rank, rank=r) for r in Rank(tp=2).all_ranks()
    ]


def spread(shards, name, first_node=0, **sizes):
    return [
        shards.attach(name, node=first_node + r.number, rank=r) for r in Rank(**sizes).all_ranks()
    ]


def load_all(ranks, request, expected):
    """Each rank's hit, having checked its bytes."""
    hits = []
    for rank, kv in zip(ranks, expected, strict=True):
        loaded = rank.empty_kv(len(kv[0][0]))
        hits.append(rank.load(request, loaded))
        own_tokens = min(hits[-1], len(kv[0][0]))
        assert kv_bytes(loaded, own_tokens) == kv_bytes(kv, own_tokens)
    return hits


def pages(cluster):
    return [shard["pages"] for shard in cluster.status()["shards"]]


@pytest.fixture(scope="module")
def sharded():
    with four_shards(model_with(full(0, 1))) as cluster:
        yield cluster, engine(cluster, "a", 0), engine(cluster, "b", 1)


@pytest.mark.slow
def test_each_rank_gets_its_own_bytes_back(sharded):
    cluster, a, b = sharded
    request, kvs = fresh_request(129), [random_kv(rank, 128, seed) for seed, rank in enumerate(a)]
    a[0].save(request, kvs[0])
    assert (cluster.lookup(request).tokens, load_all(a, request, kvs)) == (0, [0, 0])
    a[1].save(request, kvs[1])
    assert cluster.lookup(request).tokens == 128
    assert load_all(a, request, kvs) == load_all(b, request, kvs) == [128, 128]
    assert cluster.status()["workers"][1]["shards"] == ["node1-cpu0", "node1-cpu1"]


@pytest.mark.slow
def test_losing_one_ranks_page_shortens_the_hit_for_both(sharded):
    cluster, a, b = sharded
    request, kvs = fresh_request(129), [random_kv(rank, 128, seed) for seed, rank in enumerate(a)]
    for rank, kv in zip(a, kvs, strict=True):
        rank.save(request, kv)
    filler = (254 - 7) * 16  # all but 7 of the pool's pages, which evicts the eighth block
    assert a[1].save(fresh_request(filler), a[1].empty_kv(filler)) == filler
    assert cluster.lookup(request).tokens == 112
    assert load_all(a, request, kvs) == load_all(b, request, kvs) == [112, 112]


@pytest.mark.slow
def test_another_tensor_parallel_size_joins_both_ranks_pages(sharded):
    cluster, a, _ = sharded
    request, kvs = fresh_request(129), [random_kv(rank, 128, seed) for seed, rank in enumerate(a)]
    for rank, kv in zip(a, kvs, strict=True):
        rank.save(request, kv)
    joined = [
        [torch.cat(pair, 1) for pair in zip(*layers, strict=True)]
        for layers in zip(*kvs, strict=True)
    ]
    with cluster.attach("whole", node=1) as whole:
        assert load_all([whole], request, [joined]) == [128]


@pytest.mark.slow
def test_invalidation_fences_off_a_frozen_shard(sharded):
    cluster, a, b = sharded
    request = fresh_request(65)
    for rank in a:
        eventually(lambda rank=rank: rank.save(request, rank.empty_kv(64)) == 64)

    def listed():
        return next((s for s in cluster.status()["shards"] if s["name"] == a[1].shard), None)

    before = eventually(listed)
    os.kill(before["pid"], signal.SIGSTOP)
    try:
        # Its other threads go on answering until one of them has taken the signal.
        eventually(lambda: psutil.Process(before["pid"]).status() == psutil.STATUS_STOPPED)
        assert cluster.invalidate(salt=request.salt) == 4
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(before["pid"], signal.SIGCONT)
    assert [rank.load(request, rank.empty_kv(64)) for rank in (*a, *b)] == [0] * 4
    eventually(lambda: a[1].save(request, a[1].empty_kv(64)) == 64)
    eventually(lambda: (now := listed()) and now["incarnation"] != before["incarnation"])


@pytest.mark.slow
def test_mla_is_stored_once_for_each_engine():
    with four_shards(model_with(mla(0, 1))) as cluster:
        a, b = engine(cluster, "a", 0), engine(cluster, "b", 1)
        request, kvs = fresh_request(129), [random_kv(a[0], 128)] * 2
        assert [rank.save(request, kvs[0]) for rank in a] == [128, 128]
        assert load_all(a, request, kvs) == [128, 128]
        eventually(lambda: pages(cluster) == [4, 4, 0, 0])
        assert load_all(b, request, kvs) == [128, 128]
        eventually(lambda: pages(cluster) == [4, 4, 4, 4])


def test_uneven_pipeline_stages_each_get_their_own_layers(redis_server):
    model, stages = model_with(full(0, 1, 2)), [1, 2]
    with InProcessCluster(redis_server.url, 4, model=model, stage_layers=stages) as shards:
        a, b = (
            spread(shards, name, first, pp=2, stage_layers=stages)
            for name, first in (("a", 0), ("b", 2))
        )
        request, kvs = fresh_request(65), [random_kv(rank, 64, seed) for seed, rank in enumerate(a)]
        for rank, kv in zip(a, kvs, strict=True):
            rank.save(request, kv)
        assert [len(kv) for kv in kvs] == stages
        assert load_all(b, request, kvs) == [64, 64]
        turned = spread(shards, "c", pp=2, stage_layers=[2, 1])
        assert [rank.load(request, rank.empty_kv(64)) for rank in turned] == [0, 0]


def test_context_parallel_hits_round_down_to_one_share_each(redis_server):
    with InProcessCluster(redis_server.url, 4) as shards:
        a, b = spread(shards, "a", cp=2), spread(shards, "b", 2, cp=2)
        request, kvs = fresh_request(90), [random_kv(rank, 32, seed) for seed, rank in enumerate(a)]
        assert [rank.save(request, kv) for rank, kv in zip(a, kvs, strict=True)] == [64, 64]
        assert load_all(b, request, kvs) == [64, 64]
        assert shards.lookup(Request(request.tokens[:60], salt=request.salt)).tokens == 32
        whole = shards.attach("whole", node=0)
        assert whole.load(request, whole.empty_kv(90)) == 0


def test_the_other_ranks_owner_overrules_the_index(redis_server):
    with InProcessCluster(redis_server.url, tensor_parallel=2) as shards:
        a, request = spread(shards, "a", tp=2), fresh_request(65)
        for rank in a:
            rank.save(request, rank.empty_kv(64))
        shards.before_peer_call = lambda *_: a[1].save(
            fresh_request(1020 * 16), a[1].empty_kv(1020 * 16)
        )
        assert a[0].load(request, a[0].empty_kv(64)) == 32


@pytest.mark.parametrize("group", [full(0), mla(0)])
def test_an_engines_own_hits_go_on_without_redis(tmp_path, group):
    options = {"model": model_with(group), "tensor_parallel": 2}
    with RedisProcess(tmp_path) as server, InProcessCluster(server.url, **options) as shards:
        a, request = spread(shards, "a", tp=2), fresh_request(65)
        kvs = [random_kv(a[0], 64)] * 2
        for rank in a:
            rank.save(request, kvs[0])
        assert load_all(a, request, kvs) == [64, 64]
        server.stop()
        assert load_all(a, request, kvs) == [64, 64]
