"""A prefix that is leased for an engine, and the copy that ends that lease."""

from dataclasses import dataclass

from kvcluster.client.layer_load import LayerLoad
from kvcluster.client.pages import Copy, Port
from kvcluster.client.session import Session
from kvcluster.copy.paged import Blocks, EngineKV, Layers, PagedKV, empty_layers
from kvcluster.errors import KVClusterError, MismatchError, UnavailableError
from kvcluster.pool.parts import Part
from kvcluster.protocol.engine import Held
from kvcluster.store.hits import needed


@dataclass(frozen=True)
class Lease:
    session: Session
    number: int


class Hit:
    """`Worker.hold` makes one. It can be read once, and only inside that `with` block."""

    def __init__(self, port: Port, held: Held, lease: Lease | None, boundaries: list[int]) -> None:
        self.tokens = held.num_blocks * port.span
        self.pulled_bytes = held.pulled_bytes
        """What other shards sent for it, by transport: `mapped`, `nccl` or `tcp`."""
        self.boundaries = [block * port.span for block in boundaries if block > held.num_blocks]
        """The later positions at which states and window tails are worth saving, ascending."""
        self._port = port
        self._held = held
        self._lease = lease if held.num_blocks else None
        self._layer_load: LayerLoad | None = None
        self._skipped_blocks = 0
        self._copied_tokens: int | None = None
        self._failure: str | None = None

    def empty_kv(self) -> Layers:
        """Tensors that just fit the hit. A window's hold only the blocks that it needs."""
        layout = self._port.layout
        return empty_layers(
            layout, self._held.num_blocks * layout.block_size, self._port.gpu, crop_windows=True
        )

    def read(self, kv: PagedKV | Layers, *, start: int = 0) -> int:
        """Copies the prefix into `kv`, and returns its length in tokens.

        On 0, compute everything: a failed copy may have left anything in `kv`. A model with
        neither windows nor states takes as much of the prefix as `kv` has room for. Whole blocks
        before the token `start` are the engine's already, and are left alone.
        """
        return self._read(EngineKV(kv, self._port.layout), start)

    def read_layers(self, kv: PagedKV | Layers, *, start: int = 0) -> LayerLoad:
        """`read`, but it returns at once. Call `wait(layer)` before computing each layer.

        Only for an engine that can start over, since a later layer may fail.
        """
        lease, last = self._unread(), self._port.layout.num_layers - 1
        num_blocks, copies = (
            self._plan(EngineKV(kv, self._port.layout), start) if lease else (0, [])
        )

        def land(layer: int) -> bool:
            own = [copy.of_layer(layer) for copy in copies]
            return lease is not None and self._land(
                lease, own, num_blocks if layer == last else None
            )

        load = LayerLoad(num_blocks * self._port.span, last + 1, self._port.gpu, land)
        self._layer_load = self._layer_load or load
        return load

    def _read(self, kv: EngineKV, start: int = 0) -> int:
        if (lease := self._unread()) is None:
            return 0
        num_blocks, copies = self._plan(kv, start)
        return num_blocks * self._port.span if self._land(lease, copies, num_blocks) else 0

    def _unread(self) -> Lease | None:
        return None if self._layer_load else self._lease

    def _plan(self, kv: EngineKV, start: int) -> tuple[int, list[Copy]]:
        num_blocks, layout = self._held.num_blocks, self._port.layout
        if all(part.tail is None for part in layout.parts):
            num_blocks = min(num_blocks, kv.room() or 0)
        self._skipped_blocks = min(start // self._port.span, num_blocks)
        targets = kv.at(num_blocks * layout.block_size)
        rows = zip(layout.parts, targets, self._held.offsets, strict=True)
        return num_blocks, [_copy_of(*row, start // self._port.span, num_blocks) for row in rows]

    def _land(self, lease: Lease, copies: list[Copy], completed_blocks: int | None) -> bool:
        """Copies and then validates. `completed_blocks` is given with the load's last copy."""
        session, counters = lease.session, self._port.counters
        try:
            for copy in copies:
                copy.run(session.pool.memory, to_pool=False)
            valid = (
                session.calls.renew(session.id, lease.number)
                if completed_blocks is None
                else self._release()
            )
        except Exception as error:
            self._port.count_failure("failed_loads", error)
            self._failure = "shard" if isinstance(error, UnavailableError) else "copy"
            self._release()
            return False
        if not valid:
            counters.add("failed_loads.lease")
            self._failure = "lease"
        elif completed_blocks:
            counters.add("loaded_tokens", completed_blocks * self._port.span)
            self._copied_tokens = (completed_blocks - self._skipped_blocks) * self._port.span
        return valid

    def _release(self) -> bool:
        lease, self._lease = self._lease, None
        try:
            return lease is not None and lease.session.calls.release(lease.session.id, lease.number)
        except KVClusterError:
            return False

    def _close(self) -> None:
        if self._layer_load:
            self._layer_load._stop()
        self._release()


def _copy_of(part: Part, target: Blocks, offsets: list[int], first: int, boundary: int) -> Copy:
    tail = needed(part.tail, boundary)
    wanted = range(max(tail.start, first), boundary)
    ids = [each for each in target.ids[wanted.start : boundary] if each is not None]
    if len(ids) < len(wanted):
        raise MismatchError(
            f"kv has no room for blocks {wanted.start} to {boundary - 1} of its {part.kind} layers"
        )
    return Copy(part, target.planes, offsets[wanted.start - tail.start :][: len(ids)], ids)
