"""The pages that one rank of a model stores. A deployment holds one such layout."""

from dataclasses import asdict, dataclass

from kvcluster.errors import MismatchError
from kvcluster.model.dtypes import ELEMENT_BYTES
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.specs import MHASpec


@dataclass(frozen=True)
class PageLayout:
    block_size: int
    specs: tuple[MHASpec, ...]
    """One for each of the model's layer groups, in their order."""

    @classmethod
    def of(cls, model: ModelSpec, block_size: int) -> "PageLayout":
        specs = (
            MHASpec(
                name=group.kind,
                layers=len(group.layers),
                heads=group.kv_heads,
                head_dim=group.head_dim,
                v_head_dim=group.v_head_dim,
                dtype=model.dtype,
            )
            for group in model.groups
        )
        return cls(block_size, tuple(specs))

    def require_same(self, engine: "PageLayout") -> None:
        """Raises `MismatchError`, naming the field, unless the engine's pages fit this layout."""
        _require("block_size", self.block_size, engine.block_size)
        _require("groups", [s.name for s in self.specs], [s.name for s in engine.specs])
        for ours, theirs in zip(self.specs, engine.specs, strict=True):
            for field, value in asdict(ours).items():
                other = getattr(theirs, field)
                # Types of one width share a pool: the namespace keeps their pages apart.
                if field != "dtype" or ELEMENT_BYTES[value] != ELEMENT_BYTES[other]:
                    _require(field, value, other)


def _require(field: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise MismatchError(
            f"page geometry: {field} is {ours} in the deployment but {theirs} in the engine"
        )
