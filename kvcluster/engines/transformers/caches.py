"""Converts between a `DynamicCache` and the tensors that a worker loads and saves."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, GenerationMixin

from kvcluster.client.hit import Hit
from kvcluster.client.worker import Worker
from kvcluster.errors import ModelError
from kvcluster.model.spec import ModelSpec

# transformers renamed this argument within version 5.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


def require_supported(model: Any, spec: ModelSpec) -> None:
    """Raises `ModelError` unless every layer keeps keys and values for every token."""
    groups = [(group.kind, group.layers) for group in spec.groups]
    others = {type(layer).__name__ for layer in empty_cache(model).layers} - {DynamicLayer.__name__}
    if groups != [("full", tuple(range(spec.num_layers)))]:
        found = " and ".join(f"{len(layers)} {kind}" for kind, layers in groups)
        found += f" layers of {spec.num_layers}"
    elif others:
        found = " and ".join(sorted(others))
    else:
        return
    raise ModelError(
        "the transformers adapter needs the same full attention in every layer, "
        f"but {spec.model_type} caches {found}"
    )


def empty_cache(model: Any) -> Any:
    return DynamicCache(config=model.config)


def read_cache(hit: Hit, num_tokens: int, model: Any, worker: Worker, num_rows: int) -> Any:
    """A cache with the hit's first `num_tokens` in each row or, if the read fails, nothing."""
    cache, spec = empty_cache(model), worker.model
    if not num_tokens:
        return cache
    num_read = num_tokens + -num_tokens % worker.block_size
    (group,) = spec.groups
    dtype, device = getattr(torch, spec.dtype), model.device
    layers = [
        [
            torch.empty(1, group.kv_heads, num_read, width, dtype=dtype, device=device)
            for width in (group.head_dim, group.v_head_dim)
        ]
        for _ in group.layers
    ]
    if hit.read(layers) == num_read:
        for layer, pair in zip(cache.layers, layers, strict=True):
            keys, values = (
                tensor[:, :, :num_tokens].expand(num_rows, -1, -1, -1) for tensor in pair
            )
            layer.update(keys[:, :, :0], values[:, :, :0])  # sets it up; all of it would be a copy
            layer.keys, layer.values = keys, values
    return cache


def first_row(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(layer.keys[:1], layer.values[:1]) for layer in cache.layers]
