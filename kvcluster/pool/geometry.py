"""Where each sub-pool's pages may lie in the one buffer. Arithmetic only.

    0       floor                                        total     total + padding
    | sink  | page | page | page | ...                    | padding |

Every sub-pool numbers its pages from byte 0. The sink takes padded writes to slot 0.
"""

from dataclasses import dataclass

from kvcluster.config.sizes import format_size
from kvcluster.errors import PoolError
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.specs import Spec


@dataclass(frozen=True)
class Band:
    """One sub-pool's geometry."""

    spec: Spec
    page_size: int
    max_slots: int
    min_slot_index: int

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.spec.entry_bytes

    @property
    def pages(self) -> range:
        """The usable pages: whole, above the sink and inside the buffer."""
        return range(
            _ceil_div(self.min_slot_index, self.page_size), self.max_slots // self.page_size
        )


@dataclass(frozen=True)
class PoolGeometry:
    total_bytes: int
    floor_bytes: int
    bands: tuple[Band, ...]

    @classmethod
    def single_band(cls, spec: Spec, total_bytes: int, page_size: int) -> "PoolGeometry":
        """For a model with one layer group. Raises `PoolError` if no page fits."""
        if page_size < 1:
            raise PoolError(f"page_size must be at least 1, not {page_size}")
        page_size = spec.page_size(page_size)
        floor = page_size * spec.entry_bytes
        band = Band(
            spec, page_size, total_bytes // spec.entry_bytes, _ceil_div(floor, spec.entry_bytes)
        )
        if not band.pages:
            raise _no_room(total_bytes, spec.name, (band.pages.start + 1) * band.page_bytes)
        return cls(total_bytes, floor, (band,))

    @classmethod
    def within(cls, layout: PageLayout, buffer_bytes: int) -> "PoolGeometry":
        """The geometry that, with its padding, fills a buffer of this size."""
        if len(layout.specs) > 1:
            names = ", ".join(spec.name for spec in layout.specs)
            raise PoolError(f"a pool holds one layer group, and this model has several: {names}")
        (spec,) = layout.specs
        page_bytes = layout.page_bytes(0)
        needed = 3 * page_bytes  # the sink, one page and the padding
        if buffer_bytes < needed:
            raise _no_room(buffer_bytes, spec.name, needed)
        return cls.single_band(spec, buffer_bytes - page_bytes, layout.block_size)

    @property
    def buffer_bytes(self) -> int:
        """The padding lets a later layer's view, which starts inside page 0, span every page."""
        return self.total_bytes + max(band.page_bytes for band in self.bands)

    def band(self, name: str) -> Band:
        for band in self.bands:
            if band.spec.name == name:
                return band
        raise PoolError(f"the pool has no sub-pool named {name!r}")


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _no_room(given_bytes: int, name: str, needed_bytes: int) -> PoolError:
    return PoolError(
        f"no room: a pool of {format_size(given_bytes)} holds no page of {name!r}; "
        f"it needs at least {needed_bytes} bytes ({format_size(needed_bytes)})"
    )
