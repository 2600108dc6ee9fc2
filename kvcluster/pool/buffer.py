"""The pool's one byte buffer, and each sub-pool's tensors as views of it."""

import torch

from kvcluster.errors import PoolError
from kvcluster.model.dtypes import ELEMENT_BYTES
from kvcluster.pool.geometry import Band, PoolGeometry
from kvcluster.pool.specs import MHASpec


class PoolBuffer:
    def __init__(self, geometry: PoolGeometry, raw: torch.Tensor | None = None) -> None:
        """Views `raw`, a flat uint8 tensor such as a mapped pool, or else a new zeroed buffer."""
        if raw is None:
            raw = torch.zeros(geometry.buffer_bytes, dtype=torch.uint8)
        if raw.dtype != torch.uint8 or raw.shape != (geometry.buffer_bytes,):
            raise PoolError(f"the buffer must be {geometry.buffer_bytes} bytes of uint8")
        self.geometry = geometry
        self.raw = raw

    def paged(self, name: str) -> list[torch.Tensor]:
        """Each plane as `(pages, page_size, heads, width)`, in page order."""
        band = self.geometry.band(name)
        elements, views, start = self._elements(band), [], 0
        page_elements = band.page_bytes // ELEMENT_BYTES[band.spec.planes[0].dtype]
        for plane in band.spec.planes:
            heads, width = plane.shape
            row = heads * width
            shape = (band.pages.stop, band.page_size, heads, width)
            views.append(elements[start:].as_strided(shape, (page_elements, row, width, 1)))
            start += band.page_size * row
        return views

    def mha_rows(self, name: str, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's K and V as `(rows, heads, head_dim)`; `row_of` finds a slot in them."""
        band = self.geometry.band(name)
        spec = band.spec
        if not isinstance(spec, MHASpec) or spec.head_dim != spec.v_head_dim:
            raise PoolError(f"sub-pool {name!r} has unequal K and V widths; use its paged views")
        if not 0 <= layer < spec.layers:
            raise PoolError(f"sub-pool {name!r} has no layer {layer}")
        rows_per_page = 2 * spec.layers * band.page_size
        num_rows = band.pages.stop * rows_per_page
        row = spec.heads * spec.head_dim
        rows = self._elements(band)[: (num_rows + rows_per_page) * row].view(
            -1, spec.heads, spec.head_dim
        )
        keys, values = 2 * layer * band.page_size, (2 * layer + 1) * band.page_size
        return rows[keys : keys + num_rows], rows[values : values + num_rows]

    def row_of(self, name: str, slot: int) -> int:
        band = self.geometry.band(name)
        page, token = divmod(slot, band.page_size)
        return page * len(band.spec.planes) * band.page_size + token

    def _elements(self, band: Band) -> torch.Tensor:
        size = ELEMENT_BYTES[band.spec.planes[0].dtype]
        return self.raw[: len(self.raw) // size * size].view(
            getattr(torch, band.spec.planes[0].dtype)
        )
