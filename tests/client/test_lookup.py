import pytest

from kvcluster import Request
from tests.builders import BLOCK, fresh_request, random_kv
from tests.in_process import InProcessCluster
from tests.redis_process import RedisProcess


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisProcess(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="module")
def shards(server):
    with InProcessCluster(server.url, pool_bytes=32 << 20) as running:
        yield running


@pytest.mark.parametrize(("on_a", "on_b"), [(1, 0), (63, 64), (65, 1), (700, 333), (2047, 2046)])
def test_each_holders_share_of_a_long_prompt_is_exact(shards, on_a, on_b):
    request = fresh_request(2048 * BLOCK)
    with shards.attach("a", node=0) as a, shards.attach("b", node=1) as b:
        for worker, num_blocks in ((a, on_a), (b, on_b)):
            worker.save(request, worker.empty_kv(num_blocks * BLOCK))
        found = shards.lookup(request)
    expected = {(0, "host", ("a",)): on_a * BLOCK, (1, "host", ("b",)): on_b * BLOCK}
    assert found.tokens == max(expected.values())
    assert {(h.node, h.tier, h.workers): h.tokens for h in found.holders} == {
        holder: tokens for holder, tokens in expected.items() if tokens
    }


def test_a_lookup_reads_one_key_for_each_run_in_one_round_trip(shards, monkeypatch):
    request, sizes, blocks = fresh_request(2048 * BLOCK), [], shards._index.blocks

    def read(keys, only, read=blocks.read):
        sizes.append(len(keys))
        return read(keys, only)

    with shards.attach("a", node=0) as a:
        a.save(request, a.empty_kv(1000 * BLOCK))
        monkeypatch.setattr(blocks, "read", read)
        assert shards.lookup(request).tokens == 1000 * BLOCK
    assert sizes == [32]


def test_pages_are_found_after_their_engine_has_gone(shards):
    request = fresh_request(40)
    with shards.attach("a", node=0, weights="gone") as a:
        a.save(request, random_kv(a, 40))
    assert shards.lookup(request).tokens == 32
    assert "no live worker" in shards.lookup(request, worker="a").reason
    assert shards.lookup(Request(request.tokens)).tokens == 0
