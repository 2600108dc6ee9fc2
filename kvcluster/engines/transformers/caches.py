"""Converts between a `DynamicCache` and the tensors that a worker loads and saves."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from kvcluster.client.worker import Hit
from kvcluster.model.spec import ModelSpec

# transformers renamed this argument within version 5.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def empty_cache(model: Any) -> Any:
    return DynamicCache(config=model.config)


def read_cache(hit: Hit, model: Any, spec: ModelSpec, num_rows: int) -> Any:
    """A cache that holds all of the hit in each row or, if the read fails, nothing."""
    cache = empty_cache(model)
    if not hit.tokens:
        return cache
    (group,) = spec.groups
    dtype, device = getattr(torch, spec.dtype), model.device
    layers = [
        [
            torch.empty(1, group.kv_heads, hit.tokens, width, dtype=dtype, device=device)
            for width in (group.head_dim, group.v_head_dim)
        ]
        for _ in group.layers
    ]
    if hit.read(layers) == hit.tokens:
        for layer, pair in zip(cache.layers, layers, strict=True):
            keys, values = (tensor.expand(num_rows, -1, -1, -1) for tensor in pair)
            layer.update(keys[:, :, :0], values[:, :, :0])  # sets it up; all of it would be a copy
            layer.keys, layer.values = keys, values
    return cache


def first_row(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(layer.keys[:1], layer.values[:1]) for layer in cache.layers]
