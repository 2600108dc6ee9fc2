"""The shape of a sub-pool's entries. An entry is one token, or one state, across all layers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from kvcluster.errors import PoolError
from kvcluster.model.dtypes import ELEMENT_BYTES

STORED_BYTES = ELEMENT_BYTES | {"uint8": 1}

Direction = Literal["up", "down", "float"]


@dataclass(frozen=True, kw_only=True)
class Plane:
    """One tensor's share of a page, which is a contiguous run of it."""

    layer: int
    name: str
    shape: tuple[int, ...]
    """Of one entry: (heads, width) for attention."""
    dtype: str

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape) * STORED_BYTES[self.dtype]


@dataclass(frozen=True, kw_only=True)
class _Spec:
    name: str
    layers: int
    grows: Direction = "up"

    directions: ClassVar[tuple[Direction, ...]] = ("up", "down", "float")
    """What `grows` may be. A subclass may narrow it."""

    def __post_init__(self) -> None:
        if self.grows not in self.directions:
            raise PoolError(
                f"sub-pool {self.name!r}: grows must be one of {', '.join(self.directions)} "
                f"for {type(self).__name__}, not {self.grows!r}"
            )
        if self.layers < 1:
            raise PoolError(f"sub-pool {self.name!r}: layers must be at least 1")
        if not self.planes:
            raise PoolError(f"sub-pool {self.name!r}: an entry needs at least one tensor")
        for plane in self.planes:
            if plane.dtype not in STORED_BYTES:
                raise PoolError(f"sub-pool {self.name!r}: unknown dtype {plane.dtype!r}")
            if min(plane.shape, default=0) < 1:
                raise PoolError(
                    f"sub-pool {self.name!r}: {plane.name} has the empty shape {plane.shape}"
                )

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        """In page order."""
        return tuple(self._planes())

    @cached_property
    def entry_bytes(self) -> int:
        return sum(plane.entry_bytes for plane in self.planes)

    def page_size(self, block_size: int) -> int:
        """How many entries a page holds."""
        return block_size

    def _planes(self) -> list[Plane]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MHASpec(_Spec):
    """Full or sliding-window attention. A page is layer 0's K, its V, layer 1's K, and so on."""

    heads: int
    head_dim: int
    v_head_dim: int
    dtype: str

    def _planes(self) -> list[Plane]:
        return [
            Plane(layer=layer, name=name, shape=(self.heads, width), dtype=self.dtype)
            for layer in range(self.layers)
            for name, width in (("K", self.head_dim), ("V", self.v_head_dim))
        ]


@dataclass(frozen=True, kw_only=True)
class MLASpec(_Spec):
    """A layer's row is its latent, then its RoPE part."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    dtype: str

    def _planes(self) -> list[Plane]:
        shape = (1, self.kv_lora_rank + self.qk_rope_head_dim)
        return [
            Plane(layer=n, name="latent", shape=shape, dtype=self.dtype) for n in range(self.layers)
        ]


@dataclass(frozen=True)
class StateShape:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, kw_only=True)
class MambaSpec(_Spec):
    """Recurrent state. A page is one state: each conv tensor for all layers, then the temporal."""

    conv: tuple[StateShape, ...]
    temporal: tuple[StateShape, ...]

    def page_size(self, block_size: int) -> int:
        return 1

    def _planes(self) -> list[Plane]:
        return [
            Plane(layer=layer, name=f"{role} state", shape=state.shape, dtype=state.dtype)
            for role, states in (("conv", self.conv), ("temporal", self.temporal))
            for state in states
            for layer in range(self.layers)
        ]


@dataclass(frozen=True, kw_only=True)
class OpaqueSpec(_Spec):
    """An engine's own pages, layer after layer. An entry is one of the engine's blocks."""

    shape: tuple[int, ...]
    sub_blocks: int = 1

    def page_size(self, block_size: int) -> int:
        return self.sub_blocks

    def _planes(self) -> list[Plane]:
        return [
            Plane(layer=n, name="page", shape=self.shape, dtype="uint8") for n in range(self.layers)
        ]


Spec = MHASpec | MLASpec | MambaSpec | OpaqueSpec
