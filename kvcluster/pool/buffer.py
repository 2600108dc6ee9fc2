"""The pool's one byte buffer, and each sub-pool's tensors as views of it."""

import math
from itertools import accumulate

import torch

from kvcluster.errors import PoolError
from kvcluster.pool.geometry import Band, PoolGeometry
from kvcluster.pool.specs import STORED_BYTES, MambaSpec, MHASpec, MLASpec, Plane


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
        """Each plane as `(pages, page_size, *shape)`, in page order. It serves every spec."""
        band = self.geometry.band(name)
        return [
            self._view(
                band,
                plane,
                start,
                (band.pages.stop, band.page_bytes),
                (band.page_size, plane.entry_bytes),
            )
            for plane, start in _plane_starts(band)
        ]

    def mha_rows(self, name: str, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's K and V as `(rows, heads, head_dim)`; `row_of` finds a slot in them."""
        band = self._band(name, MHASpec, layer)
        if band.spec.planes[0].shape != band.spec.planes[1].shape:
            raise PoolError(f"sub-pool {name!r} has unequal K and V widths; use its paged views")
        return self._rows(band, 2 * layer), self._rows(band, 2 * layer + 1)

    def mla_rows(self, name: str, layer: int) -> torch.Tensor:
        """A layer's rows as `(rows, 1, kv_lora_rank + qk_rope_head_dim)`."""
        return self._rows(self._band(name, MLASpec, layer), layer)

    def row_of(self, name: str, slot: int) -> int:
        band = self.geometry.band(name)
        page, token = divmod(slot, band.page_size)
        return page * len(band.spec.planes) * band.page_size + token

    def states(self, name: str) -> list[torch.Tensor]:
        """Each conv tensor, then each temporal one, as `(layers, max_slots, *shape)`."""
        band = self._band(name, MambaSpec)
        return [
            self._view(
                band,
                plane,
                start,
                (band.spec.layers, plane.entry_bytes),
                (band.max_slots, band.page_bytes),
            )
            for plane, start in _plane_starts(band)
            if plane.layer == 0
        ]

    def _band(self, name: str, kind: type, layer: int = 0) -> Band:
        band = self.geometry.band(name)
        if not isinstance(band.spec, kind):
            raise PoolError(
                f"this view is for {kind.__name__}, and {name!r} has {type(band.spec).__name__}"
            )
        if not 0 <= layer < band.spec.layers:
            raise PoolError(f"sub-pool {name!r} has no layer {layer}")
        return band

    def _rows(self, band: Band, number: int) -> torch.Tensor:
        plane, start = _plane_starts(band)[number]
        num_rows = band.pages.stop * len(band.spec.planes) * band.page_size
        return self._view(band, plane, start, (num_rows, plane.entry_bytes))

    def _view(self, band: Band, plane: Plane, start: int, *outer: tuple[int, int]) -> torch.Tensor:
        """`outer` gives the length, and the stride in bytes, of each axis before the plane's."""
        size = STORED_BYTES[plane.dtype]
        if start % size or any(stride % size for _, stride in outer):
            raise PoolError(
                f"sub-pool {band.spec.name!r} has no {plane.dtype} view of its {plane.name}: its "
                f"start {start} and the page's {band.page_bytes} bytes must be multiples of {size}"
            )
        elements = self.raw[start : len(self.raw) // size * size].view(getattr(torch, plane.dtype))
        inner = [math.prod(plane.shape[n + 1 :]) for n in range(len(plane.shape))]
        return elements.as_strided(
            [*(length for length, _ in outer), *plane.shape],
            [*(stride // size for _, stride in outer), *inner],
        )


def _plane_starts(band: Band) -> list[tuple[Plane, int]]:
    sizes = (band.page_size * plane.entry_bytes for plane in band.spec.planes)
    return list(zip(band.spec.planes, accumulate(sizes, initial=0), strict=False))
