"""The pages that one rank of a model stores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kvcluster.keys.parallel import Rank
from kvcluster.keys.ranks import Slice
from kvcluster.model.groups import LayerGroup
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.specs import (
    Direction,
    MambaSpec,
    MHASpec,
    MLASpec,
    OpaqueSpec,
    Spec,
    StateShape,
)

_END_ORDER = ("full", "mla", "window", "state")


@dataclass(frozen=True)
class PageLayout:
    block_size: int
    dtype: str
    groups: tuple[LayerGroup, ...]
    """One rank's share of each of the model's groups, with as many layers as any stage has."""

    @classmethod
    def of(cls, model: ModelSpec, block_size: int, rank: Rank = Rank()) -> "PageLayout":  # noqa: B008
        stages = {each.stage(model.num_layers) for each in rank.all_ranks()}
        groups = []
        for group in model.groups:
            most = max(sum(layer in stage for layer in group.layers) for stage in stages)
            groups.append(replace(group.for_rank(rank.tp), layers=tuple(range(most))))
        return cls(block_size, model.dtype, tuple(groups))

    @cached_property
    def specs(self) -> tuple[Spec, ...]:
        """A sub-pool for each group, in their order."""
        kinds = [group.kind for group in self.groups]
        names = [kind if kinds.count(kind) == 1 else f"{kind}-{n}" for n, kind in enumerate(kinds)]
        return tuple(
            replace(self._spec(name, group), grows=grows)
            for name, group, grows in zip(names, self.groups, _directions(kinds), strict=True)
        )

    def page_bytes(self, group: int) -> int:
        spec = self.specs[group]
        return spec.page_size(self.block_size) * spec.entry_bytes

    def spec_of(self, piece: Slice) -> Spec:
        """A pipeline stage's page has only that stage's layers."""
        return replace(self.specs[piece.group], layers=len(piece.layers))

    def _spec(self, name: str, group: LayerGroup) -> Spec:
        layers = len(group.layers)
        if group.opaque:
            page = group.opaque
            return OpaqueSpec(
                name=name, layers=layers, shape=page.shape, sub_blocks=page.sub_blocks
            )
        if group.kind == "state":
            conv, temporal = (
                tuple(
                    StateShape(each.shape, each.dtype) for each in group.states if each.role == role
                )
                for role in ("conv", "temporal")
            )
            return MambaSpec(name=name, layers=layers, conv=conv, temporal=temporal)
        if group.kind == "mla":
            return MLASpec(
                name=name,
                layers=layers,
                kv_lora_rank=group.head_dim,
                qk_rope_head_dim=group.v_head_dim,
                dtype=self.dtype,
            )
        return MHASpec(
            name=name,
            layers=layers,
            heads=group.kv_heads,
            head_dim=group.head_dim,
            v_head_dim=group.v_head_dim,
            dtype=self.dtype,
        )


def _directions(kinds: Sequence[str]) -> list[Direction]:
    """Ends move least, so they go to the group with the most pages and that with the largest."""
    order = sorted(range(len(kinds)), key=lambda n: _END_ORDER.index(kinds[n]))
    ends: dict[int, Direction] = {order[-1]: "down", order[0]: "up"}  # a lone group grows up
    return [ends.get(n, "float") for n in range(len(kinds))]
