"""How one rank's tensors map onto pages."""

from dataclasses import dataclass, replace
from itertools import accumulate

from kvcluster.errors import MismatchError
from kvcluster.keys.parallel import Rank
from kvcluster.keys.ranks import Slice
from kvcluster.model.groups import LayerGroup
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.specs import Plane


@dataclass(frozen=True, kw_only=True)
class Part:
    """A rank's slice of one layer group."""

    slice: Slice
    kind: str
    tail: int | None
    """How many blocks before a boundary an engine needs to resume there. None: all of them."""
    planes: tuple[Plane, ...]
    """Their `layer` counts from the start of the rank's pipeline stage."""
    starts: tuple[int, ...]
    """Each plane's first byte in a page. A stage with fewer layers leaves gaps."""
    page_bytes: int
    replica: tuple[int, int]
    """(i, n): n ranks hold these same bytes, and this one stores every n-th block from the i-th."""
    is_opaque: bool = False

    def of_layer(self, layer: int) -> "Part":
        """With only that layer's planes, which become layer 0's."""
        kept = [n for n, plane in enumerate(self.planes) if plane.layer == layer]
        planes = tuple(replace(self.planes[n], layer=0) for n in kept)
        return replace(self, planes=planes, starts=tuple(self.starts[n] for n in kept))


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
            group, spec = model.groups[piece.group], layout.specs[piece.group]
            sizes = (spec.page_size(block_size) * plane.entry_bytes for plane in spec.planes)
            used = [
                (replace(plane, layer=piece.layers[plane.layer] - stage.start), start)
                for plane, start in zip(spec.planes, accumulate(sizes, initial=0), strict=False)
                if plane.layer < len(piece.layers)
            ]
            part = Part(
                slice=piece,
                kind=group.kind,
                tail=tail_blocks(group, block_size),
                planes=tuple(plane for plane, _ in used),
                starts=tuple(start for _, start in used),
                page_bytes=layout.page_bytes(piece.group),
                replica=rank.replica(piece),
                is_opaque=group.opaque is not None,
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


def tail_blocks(group: LayerGroup, block_size: int) -> int | None:
    if group.kind == "state":
        return 1  # a state's page has the key of the block at whose end it was taken
    return None if group.window is None else window_blocks(group.window, block_size)


def window_blocks(window: int, block_size: int) -> int:
    """How many blocks cover the `window - 1` tokens before a boundary."""
    return -(-(window - 1) // block_size)
