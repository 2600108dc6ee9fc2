"""Models that no CPU runs: the connector moves the tensors that vLLM allocates for them."""

import pytest
import torch

from kvcluster import Request
from kvcluster.engines.vllm.groups import read_groups, scheduler_block_size
from kvcluster.engines.vllm.pages import EngineModel, EnginePages
from kvcluster.engines.vllm.refusals import require_servable
from tests.builders import eventually
from tests.vllm_engine.engines import in_own_process, transfer_config
from tests.vllm_engine.models import fresh_prompt

BLOCKS = 2


def round_trip(name, folder, redis_url):
    """Returns each group's kind and number of layers, and the look-ahead."""
    from vllm.config import KVTransferConfig

    import kvcluster
    from tests.vllm_engine.cpu_workers import speed_up
    from tests.vllm_engine.gpu_layouts import allocate

    speed_up()
    config, cache_config, caches = allocate(name, folder)
    config.kv_transfer_config = KVTransferConfig(**transfer_config())
    require_servable(config)
    groups, size = read_groups(config, cache_config), scheduler_block_size(config, cache_config)
    pages = EnginePages(config, groups, caches, cache_config.num_blocks)
    model = EngineModel(config, groups, [pages.layer_pages])
    assert set(pages.layer_numbers) == set(caches)
    for cache in caches.values():
        torch.empty(0, dtype=torch.uint8).set_(cache.untyped_storage()).random_()

    # Groups share memory, so each has blocks of its own, as under vLLM's scheduler.
    free = iter(range(1, cache_config.num_blocks))
    source, target = ([[next(free) for _ in range(BLOCKS)] for _ in groups] for _ in range(2))
    request = Request(fresh_prompt(BLOCKS * size + 5))
    with kvcluster.connect(redis_url=redis_url) as cluster:
        a, b = (
            cluster.attach(worker, node=node, model=model.spec, weights="w", block_size=size)
            for node, worker in enumerate("ab")
        )
        assert a.save(request, pages.paged([source[each] for each in model.sources]))
        eventually(lambda: cluster.lookup(request, worker="b").tokens == BLOCKS * size)
        with b.hold(request) as hit:
            loaded = hit.read(pages.paged([target[each] for each in model.sources]))
    assert loaded == BLOCKS * size

    for group, saved, landed in zip(groups, source, target, strict=True):
        needed = slice(-1 if group.kind == "state" else 0, None)
        for layer in group.specs:
            blocks = caches[layer].unflatten(0, (cache_config.num_blocks, -1))
            if group.kind == "state":  # the rest of its page is padding
                blocks = blocks[..., : group.specs[layer].real_page_size_bytes]
            ours, theirs = (blocks[ids[needed]].view(torch.uint8) for ids in (landed, saved))
            assert torch.equal(ours, theirs), layer
    return sorted((group.kind, len(group.specs)) for group in groups), model.spec.lookahead


@pytest.fixture(scope="module")
def cluster(two_nodes):
    with two_nodes() as running:
        yield running


@pytest.mark.parametrize(
    ("name", "groups", "lookahead"),
    [
        ("deepseek_v32", [("full", 4)], 0),  # two layers, each with an indexer
        ("minimax_m3", [("full", 3)], 0),
        ("qwen3_next_mtp", [("full", 2), ("state", 1), ("state", 2)], 1),
    ],
)
def test_every_cache_lands_on_the_other_node(cluster, tmp_path, name, groups, lookahead):
    assert in_own_process(round_trip, name, tmp_path, cluster.redis_url) == (groups, lookahead)
