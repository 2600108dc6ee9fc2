"""What an engine hits, as a scheduler predicts it and as vLLM's own tables and tensors show it."""

import hashlib
import re
from unittest import mock

import torch

import kvcluster
from tests.vllm_engine.engines import core, generate


def own_tokens(cluster, prompt):
    """What a new scheduler credits to each engine's own cache, in the order of its routes."""
    with kvcluster.connect(cluster.name, redis_url=cluster.redis_url) as scheduler:
        routes = scheduler.route(kvcluster.Request(prompt))
    found = (re.search(r"(\d+) of the local tokens", each.explanation) for each in routes)
    return {route.worker: int(n[1]) if n else 0 for route, n in zip(routes, found, strict=True)}


# These run in the engine's process.


def own_hit(llm, prompt):
    """Asks vLLM's own cache, and leaves it as it is."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    engine = core(llm)
    request = Request("", prompt, SamplingParams(), None, block_hasher=engine.request_block_hasher)
    return engine.scheduler.kv_cache_manager.get_computed_blocks(request)[1]


def answer_with_pages(llm, prompt, num_tokens):
    """Returns the answer, and a digest of each block that it was given for its first tokens.

    A digest's key is (rank, layer, the block's position).
    """
    manager, tables = core(llm).scheduler.kv_cache_manager, []
    allocate = manager.allocate_slots

    def recording(request, *arguments, **options):
        blocks = allocate(request, *arguments, **options)
        tables.append(manager.get_block_ids(request.request_id))
        return blocks

    with mock.patch.object(manager, "allocate_slots", recording):
        (answer,) = generate(llm, [prompt], max_tokens=2)
    managers, null = manager.coordinator.single_type_managers, manager.block_pool.null_block
    places = [
        {n: b for n, b in enumerate(table[: num_tokens // each.block_size]) if b != null.block_id}
        for table, each in zip(tables[0], managers, strict=True)
    ]
    ranks = llm.collective_rpc(_digests, args=(places,))
    return answer, {key: digest for digests in ranks for key, digest in digests.items()}


def _digests(worker, places):
    config, digests = worker.model_runner.kv_cache_config, {}
    layers = worker.vllm_config.compilation_config.static_forward_context
    for group, blocks in zip(config.kv_cache_groups, places, strict=False):
        for name in group.layer_names:
            cache = layers[name].kv_cache
            for position, block in blocks.items():
                tensors = cache if isinstance(cache, tuple | list) else [cache]
                pages = (each.unflatten(0, (config.num_blocks, -1))[block] for each in tensors)
                raw = torch.cat([page.flatten().view(torch.uint8) for page in pages])
                digests[worker.rank, name, position] = hashlib.sha256(raw.numpy()).hexdigest()
    return digests
