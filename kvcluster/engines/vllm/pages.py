"""vLLM's KV tensors as opaque pages, and the model that they make."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm

from kvcluster.copy.paged import PagedKV
from kvcluster.engines.vllm.groups import CacheGroup
from kvcluster.engines.vllm.identity import settings_digest
from kvcluster.errors import ConfigError
from kvcluster.model.dtypes import dtype_name
from kvcluster.model.groups import LayerGroup, OpaquePage
from kvcluster.model.spec import ModelSpec

BlockIds = Sequence[Sequence[int | None]]
"""For each of vLLM's groups, its block for each of a request's blocks."""


class EnginePages:
    def __init__(
        self,
        vllm_config: Any,
        groups: Sequence[CacheGroup],
        caches: Mapping[str, torch.Tensor],
        num_blocks: int,
    ) -> None:
        self.layer_numbers: dict[str, int] = {}
        self._layers: list[tuple[torch.Tensor]] = []
        members: dict[tuple[int, OpaquePage], list[int]] = {}
        for number, group in enumerate(groups):
            for name, spec in group.specs.items():
                backend = _backend(vllm_config.compilation_config.static_forward_context.get(name))
                pages, page = _as_pages(name, caches[name], num_blocks, f"{backend} {spec!r}")
                members.setdefault((number, page), []).append(len(self._layers))
                self.layer_numbers[name] = len(self._layers)
                self._layers.append((pages,))
        self.device = self._layers[0][0].device
        # Layers of one vLLM group may have different pages, and are then several of ours.
        self._sources = [number for number, _ in members]
        tp = vllm_config.parallel_config.tensor_parallel_size
        ours = (
            LayerGroup(
                kind=groups[number].kind,
                layers=tuple(layers),
                window=groups[number].window,
                kv_heads=1 if groups[number].kind == "mla" else tp,
                opaque=page,
            )
            for (number, page), layers in members.items()
        )
        model = vllm_config.model_config
        self.model = ModelSpec(
            name=model.model,
            model_type=model.hf_config.model_type,
            num_layers=len(self._layers),
            groups=tuple(ours),
            vocab_size=model.get_vocab_size() or None,
            dtype=dtype_name(model.dtype),
            compute_dtype=dtype_name(model.dtype),
            quantization=model.quantization or "",
            config_digest=settings_digest(vllm_config),
        )

    def paged(self, block_ids: BlockIds) -> PagedKV:
        return PagedKV(self._layers, [block_ids[number] for number in self._sources])


def _as_pages(
    name: str, cache: torch.Tensor, num_blocks: int, description: str
) -> tuple[torch.Tensor, OpaquePage]:
    """A view `(blocks, ..., bytes)` in memory order, with as few axes as its gaps allow."""
    if not isinstance(cache, torch.Tensor) or len(cache) % num_blocks:
        raise ConfigError(f"{name}'s KV cache is not a tensor of {num_blocks} blocks")
    # A block of the scheduler's may be several of the kernel's.
    blocks, size = cache.unflatten(0, (num_blocks, -1)), cache.element_size()
    axes = sorted(
        (axis for axis in range(1, blocks.dim()) if blocks.shape[axis] > 1),
        key=lambda axis: -blocks.stride(axis),
    )
    shape, strides = [size], [1]
    for axis in reversed(axes):
        length, stride = blocks.shape[axis], blocks.stride(axis) * size
        if stride == shape[0] * strides[0]:
            shape[0] *= length
        else:
            shape.insert(0, length)
            strides.insert(0, stride)
    if len(shape) > 3 or math.prod(shape) != blocks[0].nbytes:
        raise ConfigError(f"{name}'s KV cache has a layout that cannot be copied")
    pages = torch.empty(0, dtype=torch.uint8, device=cache.device).set_(
        cache.untyped_storage(),
        int(cache.storage_offset()) * size,
        (num_blocks, *shape),
        (blocks.stride(0) * size, *strides),
    )
    layout = f"vllm {vllm.__version__} {name.rpartition('.')[2]} {description}"
    layout += f" {tuple(blocks.shape[1:])} {axes}"
    if not cache.is_cuda:  # the CPU kernels pack a page for the processor's instructions
        layout += f" {torch.backends.cpu.get_cpu_capability()} {torch.cpu._is_amx_tile_supported()}"
    return pages, OpaquePage(
        layout=hashlib.sha256(layout.encode()).hexdigest()[:32], shape=tuple(shape)
    )


def _backend(layer: Any) -> str:
    return "" if layer is None else str(layer.get_attn_backend().__qualname__)
