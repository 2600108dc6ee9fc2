"""Layers that cache the same shape in the same way, and how tensor parallelism divides them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from kvcluster.errors import ModelError
from kvcluster.model.dtypes import ELEMENT_BYTES


@dataclass(frozen=True, kw_only=True)
class StateTensor:
    """One tensor of a layer's recurrent state, without its batch axis."""

    role: Literal["conv", "temporal"]
    shape: tuple[int, ...]
    dtype: str
    parts: tuple[tuple[int, int], ...]
    """The first axis as runs of (units, rows in a unit). Ranks divide each run's units."""

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]

    def for_rank(self, tp: int) -> "StateTensor":
        parts = tuple(
            (_share(units, tp, "state heads or groups"), rows) for units, rows in self.parts
        )
        length = sum(units * rows for units, rows in parts)
        return replace(self, shape=(length, *self.shape[1:]), parts=parts)


@dataclass(frozen=True, kw_only=True)
class OpaquePage:
    """One rank's page of one layer, in a layout that only its engine understands."""

    layout: str
    """Names that layout. It is part of the storage key."""
    shape: tuple[int, ...]
    """The last axis counts bytes. Others let the engine's page be in several pieces."""
    sub_blocks: int = 1
    """How many of the engine's blocks, each of that shape, make a page, where they are shorter."""
    is_split: bool = False
    """The ranks hold equal parts of the last axis, in order, so another engine can re-slice it."""


@dataclass(frozen=True, kw_only=True)
class LayerGroup:
    """A layer that caches nothing is in no group. One that caches two things is in two."""

    kind: Literal["full", "window", "mla", "state"]
    layers: tuple[int, ...]
    """Positions in the model's stack, ascending."""
    window: int | None = None
    """A token attends to itself and to at most `window - 1` before it."""
    is_chunked: bool = False
    """A window that does not slide: a token attends within its own chunk of `window` tokens."""
    kv_heads: int = 1
    head_dim: int = 0
    """For MLA, the latent's width."""
    v_head_dim: int = 0
    """For MLA, the width of its RoPE part."""
    states: tuple[StateTensor, ...] = ()
    """Conv tensors first."""
    opaque: OpaquePage | None = None
    """If set, it gives the page, and `kv_heads` says only which ranks hold the same bytes."""
    indexer: bool = False
    """An MLA group that holds a sparse-attention indexer's keys, `head_dim` wide, and no values."""

    def entry_bytes(self, dtype: str) -> int:
        """Across its layers, for one token or for one state. States have their own dtypes."""
        row = self.kv_heads * (self.head_dim + self.v_head_dim) * ELEMENT_BYTES[dtype]
        return len(self.layers) * (row + sum(each.num_bytes for each in self.states))

    @property
    def has_head_axis(self) -> bool:
        return self.opaque is None or self.opaque.is_split

    def for_rank(self, tp: int) -> "LayerGroup":
        """What each of `tp` tensor-parallel ranks holds. Raises `ModelError` if indivisible."""
        return replace(
            self,
            kv_heads=_share(self.kv_heads, tp, "KV heads"),
            states=tuple(each.for_rank(tp) for each in self.states),
        )

    def num_shares(self, tp: int) -> int:
        """How many different slices `tp` ranks hold. With fewer than `tp`, neighbours share one."""
        units = [units for each in self.states for units, _ in each.parts] or [self.kv_heads]
        return min(tp, max(units))


def _share(units: int, tp: int, what: str) -> int:
    if units % tp and tp % units:
        raise ModelError(f"tensor parallelism of {tp} does not divide the model's {units} {what}")
    return max(units // tp, 1)
