"""Runs in an engine's process, and reads a hit's blocks through vLLM's own tables and tensors."""

import hashlib
from unittest import mock

import torch

from tests.vllm_engine.engines import core, generate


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
