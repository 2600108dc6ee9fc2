"""Everything about a config that can be checked without a cluster."""

from kvcluster.config.schema import Config
from kvcluster.config.sizes import format_size
from kvcluster.disk.format import HEADER_BYTES
from kvcluster.disk.slab import capacity_of
from kvcluster.errors import PoolError
from kvcluster.keys.parallel import Rank
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.geometry import Footprint, PoolGeometry
from kvcluster.pool.layout import PageLayout
from kvcluster.protocol.records import Geometry
from kvcluster.shard.media import host_geometry
from kvcluster.store.disk.records import stride_of


def resolve_model(config: Config) -> ModelSpec | None:
    if config.model is None:
        return None
    return ModelSpec.from_hf(
        config.model, revision=config.revision, dtype=config.dtype, weights=config.weights
    )


def resolve_geometry(config: Config, model: ModelSpec | None) -> Geometry | None:
    """Raises `PoolError` if the pool has no room for a page of the model."""
    if model is None:
        return None
    stages = config.stage_layers
    rank = Rank(tp=config.tensor_parallel, pp=len(stages) if stages else 1, stage_layers=stages)
    layout = PageLayout.of(model, config.block_size, rank)
    require_room(config, layout)
    return Geometry(model, layout)


def require_room(config: Config, layout: PageLayout) -> None:
    PoolGeometry.within(layout, config.pool.size)
    if config.pool.host_size:
        host_geometry(layout, config.pool.host_size)
    largest = stride_of(max(Footprint.of(layout.specs, layout.block_size).page_bytes))
    if config.pool.disk_size and capacity_of(config.pool.disk_size) < largest:
        raise PoolError(
            f"pool.disk_size: {format_size(config.pool.disk_size)} has no room for a page of "
            f"{format_size(largest)} beside the header of {format_size(HEADER_BYTES)}"
        )
