"""What engines count reaches their shards."""

import pytest

from kvcluster import Rank, Request
from kvcluster.client.adapters import WorkerControls
from kvcluster.metrics import catalogue
from kvcluster.shard.metrics import describe_ranks, metric_values
from tests.builders import BLOCK, TINY_PAGE_BYTES, eventually, fresh_request, random_kv
from tests.in_process import InProcessCluster, room_for
from tests.shard.disk.prompts import BLOCKS, POOL_PAGES, TOKENS, hits, only_on_disk


@pytest.fixture
def cluster(redis_server):
    with InProcessCluster(redis_server.url) as running:
        yield running


def counted(cluster, node):
    totals = cluster.shards[node].engine_counts.snapshot()
    return {".".join((metric.name, *labels)): n for (metric, labels), n in totals.items()}


def test_hit_tokens_are_split_by_where_they_were(cluster):
    request = fresh_request(5 * BLOCK + 1)
    with cluster.attach("a", node=0) as a, cluster.attach("b", node=1) as b:
        kv = random_kv(a, 5 * BLOCK + 1)
        a.save(request, kv)
        b.save(request, kv, tokens=2 * BLOCK)
        assert b.load(request, kv) == 5 * BLOCK
        with b.hold(request) as hit:
            hit.read(kv, start=4 * BLOCK)
        with b.hold(request):
            pass
    assert counted(cluster, 0) == {}
    assert counted(cluster, 1) == {
        "requests": 2,
        "prompt_tokens": 2 * (5 * BLOCK + 1),
        "hit_tokens.tcp": 3 * BLOCK,
        "hit_tokens.local": 3 * BLOCK,
    }
    assert [transport for transport, _ in cluster.shards[1].take_transfer_times()] == ["tcp"]
    assert cluster.shards[1].take_transfer_times() == []


def test_hits_from_the_host_tier_are_its_own(redis_server):
    sizes = {"pool_bytes": 10 * TINY_PAGE_BYTES, "host_bytes": 1 << 20}
    with InProcessCluster(redis_server.url, nodes=1, **sizes) as cluster:
        with cluster.attach("a", node=0) as a:
            request, kv = fresh_request(8 * BLOCK + 1), random_kv(a, 8 * BLOCK + 1)
            a.save(request, kv)
            a.save(fresh_request(8 * BLOCK + 1), kv)
            assert a.load(request, kv) == 8 * BLOCK
            promoted = a.stats()["pulled_bytes.host"] // TINY_PAGE_BYTES
        assert counted(cluster, 0)["hit_tokens.host"] == promoted * BLOCK > 0
        assert {transport for transport, _ in cluster.shards[0].take_transfer_times()} == {"host"}


def test_hits_from_the_shards_disk_are_its_own(redis_server, tmp_path):
    disk = {"disk_path": tmp_path, "disk_size": "8MiB"}
    with InProcessCluster(redis_server.url, 1, room_for(POOL_PAGES), disk=disk) as cluster:
        with cluster.attach("a", node=0) as a:
            assert hits(a, only_on_disk(cluster, a)) == [TOKENS]
        assert counted(cluster, 0)["hit_tokens.disk"] == TOKENS
        values = metric_values(cluster.shards[0].describe().stats, 0)
    assert values[catalogue.DISK_BYTES, ("read",)] == BLOCKS * TINY_PAGE_BYTES
    assert values[catalogue.PULLED_BYTES, ("disk",)] == BLOCKS * TINY_PAGE_BYTES


def test_each_request_that_loads_nothing_has_one_reason(cluster):
    with cluster.attach("a", node=0) as a:
        kv = random_kv(a, 2 * BLOCK + 1)
        for request in (fresh_request(2 * BLOCK + 1), fresh_request(3), Request([5000] * 33)):
            assert a.load(request, kv) == 0
            a.save(request, kv)
        a.save(request := fresh_request(2 * BLOCK + 1), kv)
        with a.hold(request) as hit:
            with cluster.shards[0].contents as store:
                store.release_abandoned(a._sessions.current().id, set(), 1000)
            assert hit.read(kv) == 0
    assert counted(cluster, 0) == {
        "requests": 4,
        "prompt_tokens": 33 + 3 + 33,
        "misses.cold": 1,
        "misses.short": 1,
        "misses.lease": 1,
        "failed_loads.lease": 1,
        "uncacheable_requests.token": 1,
    }


def test_a_new_shard_hears_of_the_outage_and_of_nothing_twice(cluster):
    with cluster.attach("a", node=0) as a:
        kv = a.empty_kv(33)
        a.load(fresh_request(33), kv)
        eventually(lambda: a._reporter._sent["prompt_tokens"])
        cluster.stop(0)
        a.load(fresh_request(33), kv)
        cluster.start(0)
        assert eventually(lambda: counted(cluster, 0)) == {
            "requests": 1,
            "prompt_tokens": 33,
            "misses.shard": 1,
            "failed_loads.shard": 1,
        }


def test_a_worker_counts_a_request_once_however_many_ranks_it_has(redis_server):
    with InProcessCluster(redis_server.url, tensor_parallel=2) as cluster:
        for rank in range(2):
            with cluster.attach("two\nlines", node=rank, rank=Rank(tp=2, tp_rank=rank)) as worker:
                worker.load(fresh_request(33), worker.empty_kv(33))
                WorkerControls(worker).add_counts({"uncacheable.lora": 2})
                ranks = cluster.shards[rank].describe().ranks
                assert describe_ranks(ranks) == f"'two\\nlines' rank {rank}/2"
        assert counted(cluster, 0)["requests"] == 1
        assert counted(cluster, 0)["uncacheable_requests.lora"] == 2
        assert counted(cluster, 1) == {}


def test_an_engine_that_loads_only_known_hits_counts_its_own_requests(cluster):
    with cluster.attach("a", node=0) as a:
        a._reporter.sees_every_request = False
        request, kv = fresh_request(33), random_kv(a, 33)
        a.save(request, kv)
        a.load(request, kv)
        WorkerControls(a).add_counts({"requests": 5})
    assert counted(cluster, 0) == {"requests": 5, "hit_tokens.local": 32}
