"""Pages between real shard actors. One GPU is enough, and each test runs on CPU shards too."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvcluster
from kvcluster import PagedKV
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    eventually,
    fresh_request,
    kv_bytes,
    random_kv,
    tiny_model,
)
from tests.copy.layouts import LAYOUTS, engine_plane


def gpu_cluster(shards_per_node, **transfer):
    config = {
        "pool": {"size": "4MiB", "device": "cuda"},
        "placement": {"shards_per_node": shards_per_node},
        "transfer": transfer,
        "cache": {"spill": False},  # a spill to another shard could take the one link
    }
    return kvcluster.local(tiny_model(), nodes=2, config=config)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shards(request):
    """Workers on node 0, on its other shard and on node 1, and the transport between nodes."""
    if request.param == "cpu":
        yield from attach(request.getfixturevalue("cluster"), "tcp")
    else:
        with gpu_cluster(2, max_nccl_links=1) as cluster:
            yield from attach(cluster, "nccl")


def attach(cluster, link):
    with (
        cluster.attach("home", node=0, shard=0) as home,
        cluster.attach("near", node=0, shard=1) as near,
        cluster.attach("far", node=1, shard=0) as far,
    ):
        eventually(lambda: move(home, far) == link)  # pulls take TCP while a link joins
        yield home, near, far, link


def move(owner, puller, num_pages=5):
    """Saves at one, loads at the other, compares the bytes, and names the transport."""
    num_tokens = num_pages * BLOCK
    request = fresh_request(num_tokens + 1)
    kv, loaded = random_kv(owner, num_tokens, seed()), puller.empty_kv(num_tokens)
    assert owner.save(request, kv) == num_tokens
    with puller.hold(request) as hit:
        assert hit.read(loaded) == num_tokens
    assert kv_bytes(loaded, num_tokens) == kv_bytes(kv, num_tokens)
    ((transport, num_bytes),) = hit.pulled_bytes.items()
    assert num_bytes == num_pages * TINY_PAGE_BYTES
    return transport


# Each save has bytes of its own, so that neither a stale page nor a swapped one can pass.
seed = itertools.count().__next__


@pytest.mark.parametrize("num_pages", [1, 600])
def test_pages_cross_between_nodes_in_each_direction(shards, num_pages):
    home, _, far, link = shards
    assert move(home, far, num_pages) == link
    assert move(far, home, num_pages) == link


def test_two_nodes_pull_from_each_other_at_once(shards):
    home, _, far, link = shards
    with ThreadPoolExecutor(4) as threads:
        transports = set(threads.map(move, [home, far] * 10, [far, home] * 10))
    assert link in transports
    assert transports <= {link, "tcp"}  # a pull that finds the link busy for long takes TCP


def test_shards_of_one_node_copy_from_each_others_mapping(shards):
    home, near, *_ = shards
    assert move(home, near) == move(near, home) == "mapped"


@pytest.mark.parametrize("on_host", [False, True], ids=["by the pool", "on the host"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "strided_last"])
def test_an_engines_paged_cache_goes_through_the_mapped_pool(shards, layout, on_host):
    home, *_ = shards
    plain = home.empty_kv(3 * BLOCK)
    device, shape = "cpu" if on_host else plain[0][0].device, (8, *plain[0][0][:BLOCK].shape)
    layers = [
        [engine_plane(layout, shape, torch.bfloat16, seed(), device)[0] for _ in layer]
        for layer in plain
    ]
    planes = [plane.view(torch.int16) for layer in layers for plane in layer]
    expected = [plane.clone() for plane in planes]
    for plane in expected:
        plane[[0, 7, 3]] = plane[[6, 1, 2]]
    request = fresh_request(3 * BLOCK + 1)

    assert home.save(request, PagedKV(layers, [6, 1, 2])) == 3 * BLOCK
    assert home.load(request, PagedKV(layers, [0, 7, 3])) == 3 * BLOCK
    assert home.load(request, plain) == 3 * BLOCK

    assert all(map(torch.equal, planes, expected))
    saved = [[plane[[6, 1, 2]].flatten(0, 1) for plane in expected]]
    assert kv_bytes(plain, 3 * BLOCK) == kv_bytes(saved, 3 * BLOCK)


@pytest.mark.gpu
@pytest.mark.slow
def test_gpu_shards_use_tcp_with_nccl_off():
    with gpu_cluster(1, nccl=False) as cluster:
        home, far = cluster.attach("home", node=0), cluster.attach("far", node=1)
        assert home.empty_kv(1)[0][0].is_cuda
        assert move(home, far, 600) == move(far, home) == move(home, far) == "tcp"
