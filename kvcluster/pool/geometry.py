"""Where each sub-pool's pages may lie in the one buffer. Arithmetic only.

    0       floor                                        total     total + padding
    | sink  | up ->     | float | float |      <- down     | padding |

Every sub-pool numbers its pages from byte 0. The sink takes padded writes to slot 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kvcluster.config.sizes import format_size
from kvcluster.errors import PoolError
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.specs import MambaSpec, Spec

_ADDRESS_ORDER = ("up", "float", "down")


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
class Footprint:
    """All that an allocator needs to know of a layout. Layouts with equal ones share bands."""

    page_bytes: tuple[int, ...]
    """Each size once, in address order."""
    padding_bytes: int

    @classmethod
    def of(cls, specs: Sequence[Spec], page_size: int) -> "Footprint":
        ordered = sorted(specs, key=lambda spec: _ADDRESS_ORDER.index(spec.grows))
        sizes = (spec.page_size(page_size) * spec.entry_bytes for spec in ordered)
        return cls(tuple(dict.fromkeys(sizes)), _largest_attention_page(specs, page_size))

    def pages(self, page_bytes: int, buffer_bytes: int) -> range:
        """As `Band.pages`, in a geometry that fills the buffer."""
        first = _ceil_div(max(self.page_bytes), page_bytes)
        return range(first, (buffer_bytes - self.padding_bytes) // page_bytes)


@dataclass(frozen=True)
class PoolGeometry:
    total_bytes: int
    floor_bytes: int
    padding_bytes: int
    """It lets a later layer's view, which starts inside page 0, span every page."""
    bands: tuple[Band, ...]
    """In the order of the specs given, which for a model is that of its groups."""
    chain: tuple[int, ...]
    """Numbers of `bands` in address order: the up end, the floats, the down end."""

    @classmethod
    def of(cls, specs: Sequence[Spec], total_bytes: int, page_size: int) -> "PoolGeometry":
        """A pool that two or more sub-pools share. Raises `PoolError`, naming the broken rule."""
        return cls._build(specs, _chain(specs), total_bytes, page_size)

    @classmethod
    def single_band(cls, spec: Spec, total_bytes: int, page_size: int) -> "PoolGeometry":
        """For a model with one layer group. It grows up, whatever its spec says."""
        return cls._build([spec], (0,), total_bytes, page_size)

    @classmethod
    def empty(cls, buffer_bytes: int) -> "PoolGeometry":
        """For an allocator that is given its layouts later."""
        return cls(buffer_bytes, 0, 0, (), ())

    @classmethod
    def within(cls, layout: PageLayout, buffer_bytes: int) -> "PoolGeometry":
        """The geometry that, with its padding, fills a buffer of this size."""
        specs, page_size = layout.specs, layout.block_size
        chain = (0,) if len(specs) == 1 else _chain(specs)
        padding = _largest_attention_page(specs, page_size)
        return cls._build(specs, chain, buffer_bytes - padding, page_size, also_given=padding)

    @classmethod
    def _build(
        cls,
        specs: Sequence[Spec],
        chain: tuple[int, ...],
        total_bytes: int,
        page_size: int,
        also_given: int = 0,
    ) -> "PoolGeometry":
        """`also_given` is added to the sizes in an error, to make them the caller's own."""
        if page_size < 1:
            raise PoolError(f"page_size must be at least 1, not {page_size}")
        padding = _largest_attention_page(specs, page_size)
        floor = max(padding, *(spec.entry_bytes for spec in specs))
        bands = tuple(
            Band(
                spec,
                spec.page_size(page_size),
                max_slots=total_bytes // spec.entry_bytes,
                min_slot_index=_ceil_div(floor, spec.entry_bytes),
            )
            for spec in specs
        )
        needed, name = max(((b.pages.start + 1) * b.page_bytes, b.spec.name) for b in bands)
        if total_bytes < needed:
            raise _no_room(total_bytes + also_given, name, needed + also_given)
        return cls(total_bytes, floor, padding, bands, chain)

    @property
    def buffer_bytes(self) -> int:
        return self.total_bytes + self.padding_bytes

    def band(self, name: str) -> Band:
        for band in self.bands:
            if band.spec.name == name:
                return band
        raise PoolError(f"the pool has no sub-pool named {name!r}")


def _chain(specs: Sequence[Spec]) -> tuple[int, ...]:
    if len(specs) < 2:
        raise PoolError(
            f"a pool takes two or more sub-pools, not {len(specs)}; for one, use single_band"
        )
    names = [spec.name for spec in specs]
    for name in names:
        if names.count(name) > 1:
            raise PoolError(f"sub-pool names must be unique, and {name!r} is repeated")
    for end in ("up", "down"):
        growing = [spec.name for spec in specs if spec.grows == end]
        if len(growing) != 1:
            raise PoolError(
                f"exactly one sub-pool must grow {end}, but {' and '.join(growing) or 'none'} would"
            )
    return tuple(sorted(range(len(specs)), key=lambda n: _ADDRESS_ORDER.index(specs[n].grows)))


def _largest_attention_page(specs: Sequence[Spec], page_size: int) -> int:
    attention = (spec for spec in specs if not isinstance(spec, MambaSpec))
    return max((spec.page_size(page_size) * spec.entry_bytes for spec in attention), default=0)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _no_room(given_bytes: int, name: str, needed_bytes: int) -> PoolError:
    return PoolError(
        f"no room: a pool of {format_size(given_bytes)} holds no page of {name!r}; "
        f"it needs at least {needed_bytes} bytes ({format_size(needed_bytes)})"
    )
