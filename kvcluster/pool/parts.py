"""How one rank's tensors map onto pages."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from kvcluster.errors import MismatchError
from kvcluster.keys.parallel import Rank
from kvcluster.keys.ranks import Slice
from kvcluster.model.groups import LayerGroup
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.specs import Plane


@dataclass(frozen=True)
class Chunked:
    """The tail of chunked attention, whose chunks have so many blocks."""

    blocks: int


Tail = int | Chunked | None
"""How many blocks before a boundary an engine needs to resume there. None: all of them."""


class Split(NamedTuple):
    """How tensor parallelism divides a plane whose block is seen as `(tokens, heads, width)`."""

    axis: int
    runs: tuple[tuple[int, int], ...]
    """The whole model's axis as runs of (units, length of a unit). Ranks share out each run."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """A rank's slice of one layer group."""

    slice: Slice
    kind: str
    tail: Tail
    planes: tuple[Plane, ...]
    """Their `layer` counts from the start of the rank's pipeline stage."""
    starts: tuple[int, ...]
    """Each plane's first byte in a page."""
    strides: tuple[tuple[int, int], ...] = ()
    """As in `PageShape`, where the page is that of another engine's slice."""
    splits: tuple[Split, ...] = ()
    """For each plane, unless its head axis is unknown."""
    page_bytes: int
    replica: tuple[int, int]
    """(i, n): n ranks hold these same bytes, and this one stores every n-th block from the i-th."""
    is_opaque: bool = False
    sub_blocks: int = 1

    def of_sub_block(self, number: int) -> "Part":
        pairs = zip(self.starts, self.planes, strict=True)
        return replace(self, starts=tuple(at + number * plane.entry_bytes for at, plane in pairs))

    def of_layer(self, layer: int) -> "Part":
        """With only that layer's planes, which become layer 0's."""
        kept = [n for n, plane in enumerate(self.planes) if plane.layer == layer]
        planes = tuple(replace(self.planes[n], layer=0) for n in kept)
        strides = tuple(self.strides[n] for n in kept) if self.strides else ()
        starts = tuple(self.starts[n] for n in kept)
        return replace(self, planes=planes, starts=starts, strides=strides, splits=())


@dataclass(frozen=True, kw_only=True)
class RankLayout:
    block_size: int
    num_layers: int
    num_groups: int
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, model: ModelSpec, block_size: int, rank: Rank) -> "RankLayout":
        layout, stage, parts = (
            PageLayout.of(model, block_size, rank),
            rank.stage(model.num_layers),
            [],
        )
        for piece in rank.slices(model, block_size):
            group, spec = model.groups[piece.group], layout.spec_of(piece)
            sizes = (spec.page_size(block_size) * plane.entry_bytes for plane in spec.planes)
            *starts, page_bytes = accumulate(sizes, initial=0)
            part = Part(
                slice=piece,
                kind=group.kind,
                tail=tail_blocks(group, block_size),
                planes=tuple(
                    replace(plane, layer=piece.layers[plane.layer] - stage.start)
                    for plane in spec.planes
                ),
                starts=tuple(starts),
                splits=_splits(group, piece, len(spec.planes)),
                page_bytes=page_bytes,
                replica=rank.replica(piece),
                is_opaque=group.opaque is not None,
                sub_blocks=group.opaque.sub_blocks if group.opaque else 1,
            )
            parts.append(part)
        return cls(
            block_size=block_size,
            num_layers=len(stage),
            num_groups=len(model.groups),
            parts=tuple(parts),
        )

    def of_layer(self, layer: int) -> "RankLayout":
        if not 0 <= layer < self.num_layers:
            raise MismatchError(f"layer {layer} is not one of this rank's {self.num_layers}")
        parts = (part.of_layer(layer) for part in self.parts)
        return replace(self, num_layers=1, parts=tuple(part for part in parts if part.planes))


def _splits(group: LayerGroup, piece: Slice, num_planes: int) -> tuple[Split, ...]:
    if group.opaque:
        whole = Split(2, ((group.opaque.shape[-1] * piece.heads[1], 1),))
        return (whole,) * num_planes * group.opaque.is_split
    if not group.states:
        return (Split(1, ((group.kv_heads, 1),)),) * num_planes
    splits = []
    for state in group.states:  # its last two axes are the heads and the width
        inner = math.prod(state.shape[1:-2])
        runs = tuple((units, rows * inner) for units, rows in state.parts)
        splits += [Split(max(3 - len(state.shape), 0), runs)] * len(piece.layers)
    return tuple(splits)


def tail_blocks(group: LayerGroup, block_size: int) -> Tail:
    if group.kind == "state":
        return 1  # a state's page has the key of the block at whose end it was taken
    if group.window is None:
        return None
    return window_tail(group.window, block_size, is_chunked=group.is_chunked)


def window_tail(window: int, block_size: int, *, is_chunked: bool) -> Tail:
    return Chunked(window // block_size) if is_chunked else window_blocks(window, block_size)


def window_blocks(window: int, block_size: int) -> int:
    """How many blocks cover the `window - 1` tokens before a boundary."""
    return -(-(window - 1) // block_size)
