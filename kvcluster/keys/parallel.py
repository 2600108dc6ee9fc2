"""A rank's place in a parallel engine, and the slices that follow from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from kvcluster.errors import ConfigError
from kvcluster.keys.ranks import PLANAR_LAYOUT, Slice
from kvcluster.model.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One of an engine's `pp * tp * cp` ranks: pipeline, tensor and context parallelism."""

    tp: int = 1
    tp_rank: int = 0
    pp: int = 1
    pp_rank: int = 0
    cp: int = 1
    cp_rank: int = 0
    stage_layers: Sequence[int] | None = None
    """How many layers each pipeline stage has. Required unless `pp` divides them evenly."""
    cp_interleave: int | None = None
    """How many tokens in a row go to one context rank. By default, a block."""

    def __post_init__(self) -> None:
        for axis in ("tp", "pp", "cp"):
            size, rank = getattr(self, axis), getattr(self, f"{axis}_rank")
            if type(size) is not int or type(rank) is not int or not 0 <= rank < size:
                raise ConfigError(
                    f"{axis}_rank={rank!r} is not one of {axis}={size!r} ranks, which count from 0"
                )
        if self.stage_layers is not None:
            object.__setattr__(self, "stage_layers", tuple(self.stage_layers))

    @property
    def number(self) -> int:
        return (self.pp_rank * self.tp + self.tp_rank) * self.cp + self.cp_rank

    def all_ranks(self) -> Iterator["Rank"]:
        """The engine's ranks, by number."""
        for pp, tp, cp in product(range(self.pp), range(self.tp), range(self.cp)):
            yield replace(self, pp_rank=pp, tp_rank=tp, cp_rank=cp)

    def stage(self, num_layers: int) -> range:
        """The model's layers that this rank runs."""
        # Engines deal out a remainder in different ways, and a wrong guess mislabels layers.
        counts = self.stage_layers or (num_layers // self.pp,) * self.pp
        if len(counts) != self.pp or sum(counts) != num_layers or min(counts) < 1:
            raise ConfigError(
                f"stage_layers must share {num_layers} layers among {self.pp} pipeline stages, "
                f"which {list(counts)} does not"
            )
        start = sum(counts[: self.pp_rank])
        return range(start, start + counts[self.pp_rank])

    def slices(self, model: ModelSpec, block_size: int) -> list[Slice]:
        """One for each group that has a layer in this rank's stage."""
        stage, context, slices = self.stage(model.num_layers), self._context(block_size), []
        for number, group in enumerate(model.groups):
            if self.cp > 1 and group.kind in ("window", "state"):
                raise ConfigError(f"cp: context parallelism cannot share out {group.kind} layers")
            shares = group.num_shares(self.tp)
            if layers := tuple(layer for layer in group.layers if layer in stage):
                heads = (self.tp_rank * shares // self.tp, shares)
                layout = f"opaque:{group.opaque.layout}" if group.opaque else PLANAR_LAYOUT
                slices.append(
                    Slice(group=number, layers=layers, heads=heads, context=context, layout=layout)
                )
        return slices

    def replica(self, piece: Slice) -> tuple[int, int]:
        """(i, n): this is the i-th of the n ranks that hold the same bytes of this slice."""
        copies = self.tp // piece.heads[1]
        return self.tp_rank % copies, copies

    def _context(self, block_size: int) -> tuple[int, int, int]:
        interleave = block_size if self.cp_interleave is None else self.cp_interleave
        if type(interleave) is not int or interleave < 1 or block_size % interleave:
            raise ConfigError(f"cp_interleave must divide the block size of {block_size}")
        return self.cp_rank, self.cp, interleave if self.cp > 1 else 0
