"""The shape of a sub-pool's entries. An entry is one token across all layers."""

from dataclasses import dataclass

from kvcluster.errors import PoolError
from kvcluster.model.dtypes import ELEMENT_BYTES


@dataclass(frozen=True, kw_only=True)
class Plane:
    """One tensor's share of a page: `page_size` rows of `heads` by `width` elements."""

    heads: int
    width: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.heads * self.width * ELEMENT_BYTES[self.dtype]


@dataclass(frozen=True, kw_only=True)
class MHASpec:
    name: str
    layers: int
    heads: int
    head_dim: int
    v_head_dim: int
    dtype: str

    def __post_init__(self) -> None:
        for field in ("layers", "heads", "head_dim", "v_head_dim"):
            if getattr(self, field) < 1:
                raise PoolError(f"sub-pool {self.name!r}: {field} must be at least 1")
        if self.dtype not in ELEMENT_BYTES:
            raise PoolError(f"sub-pool {self.name!r}: unknown dtype {self.dtype!r}")

    @property
    def planes(self) -> tuple[Plane, ...]:
        """In page order: layer 0's K, its V, layer 1's K, and so on."""
        keys = Plane(heads=self.heads, width=self.head_dim, dtype=self.dtype)
        values = Plane(heads=self.heads, width=self.v_head_dim, dtype=self.dtype)
        return (keys, values) * self.layers

    @property
    def entry_bytes(self) -> int:
        width = self.head_dim + self.v_head_dim
        return self.layers * self.heads * width * ELEMENT_BYTES[self.dtype]
