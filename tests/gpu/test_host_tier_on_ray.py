"""The host tier under real shard actors. One GPU is enough, and each test runs on CPUs too."""

import itertools

import pytest

import kvcluster
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    eventually,
    fresh_request,
    kv_bytes,
    random_kv,
    tiny_model,
)

pytestmark = pytest.mark.slow

POOL_PAGES = 64
# Each save has bytes of its own, so that neither a stale page nor a swapped one can pass.
seed = itertools.count().__next__


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shards(request):
    """Workers on node 0, on its other shard and on node 1, and the transport between nodes."""
    size = (POOL_PAGES + 2) * TINY_PAGE_BYTES
    config = {
        "pool": {"size": size, "host_size": "8MiB", "device": request.param},
        "placement": {"shards_per_node": 2},
        "transfer": {"max_nccl_links": 1},
        "cache": {"spill": False},  # a spill to another shard could take the one link
    }
    link = "nccl" if request.param == "cuda" else "tcp"
    with (
        kvcluster.local(tiny_model(), nodes=2, config=config) as cluster,
        cluster.attach("home", node=0, shard=0) as home,
        cluster.attach("near", node=0, shard=1) as near,
        cluster.attach("far", node=1, shard=0) as far,
    ):
        eventually(lambda: link in load(far, *saved(home, 1)))  # pulls take TCP while a link joins
        yield home, near, far, link


def saved(worker, num_pages):
    num_tokens = num_pages * BLOCK
    request, kv = fresh_request(num_tokens + 1), random_kv(worker, num_tokens, seed())
    assert worker.save(request, kv) == num_tokens
    return request, kv


def load(worker, request, kv):
    """Loads the whole prompt, compares the bytes, and returns the pages by their source."""
    with worker.hold(request) as hit:
        loaded = hit.empty_kv()
        assert hit.read(loaded) == len(request.tokens) - 1
    assert kv_bytes(loaded, None) == kv_bytes(kv, None)
    return {source: size / TINY_PAGE_BYTES for source, size in hit.pulled_bytes.items()}


def test_four_times_the_pool_is_served_from_the_host_tier(shards):
    home, *_ = shards
    prompts = [saved(home, POOL_PAGES // 2) for _ in range(8)]
    from_host = [load(home, *each).get("host", 0) for each in prompts]
    assert sum(from_host) >= 3 * POOL_PAGES


def test_a_prompt_larger_than_the_pool_is_saved_and_loaded_in_place(shards):
    home, *_ = shards
    assert load(home, *saved(home, 300)) == {"host": 300}


def test_the_host_tier_is_written_and_read_layer_by_layer(shards):
    home, *_ = shards
    request, kv = fresh_request(200 * BLOCK + 1), random_kv(home, 200 * BLOCK, seed())
    with home.save_layers(request) as saving:
        for number, layer in enumerate(kv):
            saving.write(number, layer)
    with home.hold(request) as hit:
        loaded = hit.empty_kv()
        landing = hit.read_layers(loaded)
        for number, layer in enumerate(kv):
            assert landing.wait(number)
            assert kv_bytes([loaded[number]], None) == kv_bytes([layer], None)
    assert hit.pulled_bytes == {"host": 200 * TINY_PAGE_BYTES}


def test_a_peers_host_tier_is_pulled_into_the_pool(shards):
    home, near, far, link = shards
    prompts = [saved(home, 8) for _ in range(2)]
    for _ in range(4):
        saved(home, POOL_PAGES // 2)
    assert [load(home, *each) for each in prompts] == [{"host": 8}] * 2
    assert load(far, *prompts[0]) == {link: 8}
    assert load(near, *prompts[1]) == {"mapped": 8}


def test_a_hit_larger_than_the_pool_streams_from_a_peers_host_tier(shards):
    home, near, far, link = shards
    assert load(far, *saved(home, 300)) == {link: 300}
    assert load(home, *saved(far, 300)) == {link: 300}
    assert load(near, *saved(home, 300)) == {"mapped": 300}
