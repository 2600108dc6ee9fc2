"""What a worker's loads and saves share: its pages' layout, and one copy of some of them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kvcluster.client.session import Session
from kvcluster.copy import engine_copy
from kvcluster.copy.paged import Blocks
from kvcluster.errors import KVClusterError, MismatchError, PoolError, one_line
from kvcluster.memory.extents import PageShape
from kvcluster.metrics.counters import Counters
from kvcluster.pool.parts import Part, RankLayout
from kvcluster.store.profiles import Profile

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RankContext:
    layout: RankLayout
    profile: Profile
    span: int
    """The request's tokens in a block: a page's, times the width of context parallelism."""
    gpu: int | None
    counters: Counters

    def count_failure(self, what: str, error: Exception) -> None:
        if isinstance(error, KVClusterError) and not isinstance(error, MismatchError | PoolError):
            self.counters.add(f"{what}.shard")  # the session keeper logs an outage, once
        else:
            self.counters.add(f"{what}.copy")
            logger.warning("%s: %s", what.replace("_", " "), one_line(error))


@dataclass(frozen=True)
class Copy:
    """Block `ids[i]` of the planes goes with the part's page at `offsets[i]` of that tier."""

    part: Part
    planes: Sequence[torch.Tensor]
    tier: int
    offsets: Sequence[int]
    ids: Sequence[int]

    def of_layer(self, layer: int) -> "Copy":
        pairs = zip(self.planes, self.part.planes, strict=True)
        planes = [tensor for tensor, plane in pairs if plane.layer == layer]
        return replace(self, part=self.part.of_layer(layer), planes=planes)

    def run(self, session: Session, gpu: int | None, *, to_pool: bool) -> None:
        if self.planes:
            memory, page = (
                session.medium(self.tier),
                PageShape(self.part.page_bytes, self.part.starts, self.part.strides),
            )
            engine_copy.copy_pages(
                memory, self.planes, self.offsets, self.ids, to_pool=to_pool, page=page, gpu=gpu
            )


def copies_of(
    part: Part, engine: Blocks, tier: int, offsets: Sequence[int], blocks: Sequence[int]
) -> list[Copy]:
    """Returns the copies between these blocks of a request and their pages, one for each of a
    page's sub-blocks. A load leaves out those before a window, for which an engine has no room."""
    copies = []
    for number, ids in enumerate(engine.earlier):
        kept = [
            (at, id_) for at, n in zip(offsets, blocks, strict=True) if (id_ := ids[n]) is not None
        ]
        places = [at for at, _ in kept], [id_ for _, id_ in kept]
        copies.append(Copy(part.of_sub_block(number), engine.planes, tier, *places))
    last = part.of_sub_block(len(copies)) if copies else part
    return [*copies, Copy(last, engine.planes, tier, offsets, engine.places(blocks))]
