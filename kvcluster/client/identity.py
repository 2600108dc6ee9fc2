"""What a rank tells its shard about itself."""

from dataclasses import dataclass, replace

from kvcluster.keys.namespace import Namespace
from kvcluster.keys.parallel import Rank
from kvcluster.keys.ranks import Slice
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.geometry import Footprint
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.parts import RankLayout, tail_blocks
from kvcluster.protocol.engine import Attachment
from kvcluster.protocol.records import Geometry, RankRecord
from kvcluster.store.profiles import Profile, SlicePages


@dataclass(frozen=True, kw_only=True)
class Identity:
    name: str
    model: ModelSpec
    rank: Rank
    block_size: int
    endpoint: str | None
    labels: dict[str, str]
    adapters: dict[str, str]
    is_starting: bool = False

    def attachment(self, layout: RankLayout) -> Attachment:
        block_size, ranks = layout.block_size, list(self.rank.all_ranks())
        # Under context parallelism a block of keys spans one page from each rank.
        namespace = Namespace.of(self.model, block_size * self.rank.cp)
        page_layout = PageLayout.of(self.model, block_size, self.rank)
        slices = {
            piece.tag(): piece for rank in ranks for piece in rank.slices(self.model, block_size)
        }
        record = RankRecord(
            worker=self.name,
            rank=self.rank.number,
            num_ranks=len(ranks),
            endpoint=self.endpoint,
            labels=self.labels,
            adapters=self.adapters,
            profile=self._profile(namespace, page_layout, slices),
            slice_tags=tuple(part.slice.tag() for part in layout.parts),
            is_starting=self.is_starting,
        )
        geometry = Geometry(self.model, page_layout)
        return Attachment(
            rank=record, geometry=geometry, replicas=tuple(p.replica for p in layout.parts)
        )

    def _profile(
        self, namespace: Namespace, layout: PageLayout, slices: dict[bytes, Slice]
    ) -> Profile:
        specs = {tag: layout.spec_of(piece) for tag, piece in slices.items()}
        tails, pages = [], []
        for tag, piece in slices.items():
            group, spec = self.model.groups[piece.group], specs[tag]
            whole = replace(piece, heads=(0, 1 if group.has_head_axis else piece.heads[1]))
            page_bytes = spec.page_size(layout.block_size) * spec.entry_bytes
            tails.append((tag, tail_blocks(group, layout.block_size)))
            pages.append(SlicePages(tag, page_bytes, whole.tag(), piece.heads))
        return Profile(
            namespace,
            tuple(tails),
            tuple(pages),
            Footprint.of(list(specs.values()), layout.block_size),
            tuple(spec.name for spec in layout.specs),
            self.model.name,
        )
