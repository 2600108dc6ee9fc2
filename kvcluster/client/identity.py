"""What a rank tells its shard about itself."""

from dataclasses import dataclass

from kvcluster.keys.namespace import Namespace
from kvcluster.keys.parallel import Rank
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.parts import RankLayout, tail_blocks
from kvcluster.protocol.engine import Attachment
from kvcluster.protocol.records import Geometry, Profile, RankRecord


@dataclass(frozen=True, kw_only=True)
class Identity:
    name: str
    model: ModelSpec
    rank: Rank
    block_size: int
    endpoint: str | None
    labels: dict[str, str]
    adapters: dict[str, str]

    def attachment(self, layout: RankLayout) -> Attachment:
        block_size, ranks = layout.block_size, list(self.rank.all_ranks())
        # Under context parallelism a block of keys spans one page from each rank.
        namespace = Namespace.of(self.model, block_size * self.rank.cp)
        slices = {
            piece.tag(): tail_blocks(self.model.groups[piece.group], block_size)
            for rank in ranks
            for piece in rank.slices(self.model, block_size)
        }
        record = RankRecord(
            worker=self.name,
            rank=self.rank.number,
            num_ranks=len(ranks),
            endpoint=self.endpoint,
            labels=self.labels,
            adapters=self.adapters,
            profile=Profile(namespace, tuple(slices.items())),
            slice_tags=tuple(part.slice.tag() for part in layout.parts),
        )
        geometry = Geometry(self.model, PageLayout.of(self.model, block_size, self.rank))
        return Attachment(
            rank=record, geometry=geometry, replicas=tuple(p.replica for p in layout.parts)
        )
