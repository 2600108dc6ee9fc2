"""Layers that cache the same shape in the same way."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LayerGroup:
    kind: Literal["full"]
    layers: tuple[int, ...]
    """Positions in the model's stack, ascending."""
    kv_heads: int
    head_dim: int
    v_head_dim: int
