"""An engine's KV tensors, checked and viewed block by block."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvcluster.errors import MismatchError
from kvcluster.model.dtypes import ELEMENT_BYTES
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.specs import Plane

Layers = Sequence[Sequence[torch.Tensor]] | torch.Tensor
"""A `(K, V)` for each layer, each `(tokens, heads, head_dim)` or `(1, heads, tokens, head_dim)`."""


@dataclass(frozen=True)
class PagedKV:
    """A request's KV inside an engine's paged cache."""

    layers: Layers
    """A `(K, V)` for each layer, each `(blocks, block_size, heads, head_dim)` with any strides."""
    block_ids: Sequence[int]
    """The engine's block for each of the request's blocks, in order."""


@dataclass(frozen=True)
class Blocks:
    planes: list[torch.Tensor]
    """In page order, each `(blocks, block_size, heads, width)`. Views of the engine's memory."""
    ids: Sequence[int]


def as_blocks(kv: PagedKV | Layers, layout: PageLayout) -> Blocks:
    """Raises `MismatchError`, naming the tensor, unless `kv` has the layout's shapes and type."""
    (spec,) = layout.specs
    paged = isinstance(kv, PagedKV)
    layers = kv.layers if isinstance(kv, PagedKV) else kv
    try:
        pairs = [(keys, values) for keys, values in layers]
    except (TypeError, ValueError):
        raise MismatchError("kv must hold a (K, V) pair of tensors for each layer") from None
    if len(pairs) != spec.layers:
        raise MismatchError(f"kv has {len(pairs)} layers but the model has {spec.layers}")
    tensors = [tensor for pair in pairs for tensor in pair]
    planes = [
        _view(tensor, plane, layout.block_size, paged, position)
        for position, (tensor, plane) in enumerate(zip(tensors, spec.planes, strict=True))
    ]
    num_blocks = min(plane.shape[0] for plane in planes)
    return Blocks(
        planes, _block_ids(kv, num_blocks) if isinstance(kv, PagedKV) else range(num_blocks)
    )


def empty_layers(
    layout: PageLayout, num_tokens: int, gpu: int | None
) -> list[tuple[torch.Tensor, ...]]:
    (spec,) = layout.specs
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    return [
        tuple(
            torch.zeros(
                num_tokens,
                plane.heads,
                plane.width,
                dtype=getattr(torch, plane.dtype),
                device=device,
            )
            for plane in spec.planes[:2]
        )
        for _ in range(spec.layers)
    ]


def _view(tensor: Any, plane: Plane, block_size: int, paged: bool, position: int) -> torch.Tensor:
    name = f"layer {position // 2}'s {'KV'[position % 2]}"
    if not isinstance(tensor, torch.Tensor):
        raise MismatchError(f"{name} is a {type(tensor).__name__}, not a tensor")
    if tensor.dtype != getattr(torch, plane.dtype):
        size = ELEMENT_BYTES[plane.dtype]
        raise MismatchError(
            f"{name} is {tensor.dtype} but the worker's dtype is {plane.dtype} ({size} bytes)"
        )
    view, row = tensor.detach(), (plane.heads, plane.width)
    if paged:
        if view.shape[1:] == (block_size, *row):
            return view
        expected = f"(blocks, {block_size}, {plane.heads}, {plane.width})"
    else:
        if view.dim() == 4 and len(view) == 1:
            view = view[0].transpose(0, 1)
        if view.shape[1:] == row:
            num_blocks = len(view) // block_size
            return view[: num_blocks * block_size].view(num_blocks, block_size, *row)
        expected = (
            f"(tokens, {plane.heads}, {plane.width}) or (1, {plane.heads}, tokens, {plane.width})"
        )
    raise MismatchError(f"{name} has shape {tuple(tensor.shape)}, not {expected}")


def _block_ids(kv: PagedKV, num_blocks: int) -> list[int]:
    given: Any = kv.block_ids
    try:
        ids = list(map(operator.index, given.tolist() if hasattr(given, "tolist") else given))
    except TypeError:
        raise MismatchError("block_ids must be a flat sequence of integers") from None
    if ids and not 0 <= min(ids) <= max(ids) < num_blocks:
        raise MismatchError(f"block_ids must lie within the engine's {num_blocks} blocks")
    if len(set(ids)) != len(ids):
        raise MismatchError("block_ids names one block twice")
    return ids
