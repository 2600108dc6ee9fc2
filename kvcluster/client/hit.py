"""A prefix that is leased for an engine."""

from kvcluster.client.layer_load import LayerLoad
from kvcluster.client.load import Load
from kvcluster.client.pages import RankContext
from kvcluster.copy.paged import EngineKV, Layers, PagedKV, empty_layers


class Hit:
    """`Worker.hold` makes one. It can be read once, and only inside that `with` block."""

    def __init__(self, context: RankContext, load: Load, boundaries: list[int]) -> None:
        self.tokens = load.tokens
        self.pulled_bytes = load.pulled_bytes
        """What does not come from the pool: `host` for the host tier, and `mapped`, `nccl` or
        `tcp` for other shards. For a hit that streams, it is what is expected until it is read."""
        self.boundaries = [n * context.span for n in boundaries if n > load.held.num_blocks]
        """The later positions at which states and window tails are worth saving, ascending."""
        self._context = context
        self._load = load

    def empty_kv(self) -> Layers:
        """Tensors that just fit the hit. A window's hold only the blocks that it needs."""
        layout, num_blocks = self._context.layout, self._load.held.num_blocks
        return empty_layers(
            layout, num_blocks * layout.block_size, self._context.gpu, crop_windows=True
        )

    def read(self, kv: PagedKV | Layers, *, start: int = 0) -> int:
        """Copies the prefix into `kv`, and returns its length in tokens.

        On 0, compute everything: a failed copy may have left anything in `kv`. A model with
        neither windows nor states takes as much of the prefix as `kv` has room for. Whole blocks
        before the token `start` are the engine's already, and are left alone.
        """
        return self._load.read(EngineKV(kv, self._context.layout), start)

    def read_layers(self, kv: PagedKV | Layers, *, start: int = 0) -> LayerLoad:
        """As `read`, but it returns at once. Call `wait(layer)` before computing each layer.

        Only for an engine that can start over, since a later layer may fail.
        """
        return self._load.read_layers(lambda: EngineKV(kv, self._context.layout), start)
