"""One load in the engine's process: copy each range, then have the shard validate it."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence

from kvcluster.client.layer_load import LayerLoad
from kvcluster.client.pages import Copy, RankContext, copies_of
from kvcluster.client.session import SessionLease
from kvcluster.copy.paged import Blocks, EngineKV
from kvcluster.copy.reslicing import reslice
from kvcluster.errors import KVClusterError, MismatchError, TransferError, UnavailableError
from kvcluster.pool.parts import Part
from kvcluster.protocol.engine import Held, TenantHit
from kvcluster.store.hits import needed
from kvcluster.store.records import POOL, Range, Tenant

_Targets = list[list[tuple[Part, Blocks]]]
"""For each slice that is loaded, what its pages hold and where that goes."""


class Load:
    def __init__(
        self, context: RankContext, held: Held, lease: SessionLease | None, tenant: Tenant
    ) -> None:
        self.held = held
        self.tokens = held.num_blocks * context.span
        self.pulled_bytes = dict(Counter(held.pulled_bytes) + Counter(held.streamed_bytes))
        """A stream's bytes are as expected, until it has been read."""
        self.copied_tokens: int | None = None
        self.failure: str | None = None
        self._context = context
        self._lease = lease if held.num_blocks else None
        self._layer_load: LayerLoad | None = None
        self._tenant = tenant
        self._host_s = 0.0

    def read(self, kv: EngineKV, start: int = 0) -> int:
        if (lease := self._unread()) is None:
            return 0
        blocks, targets = self._targets(kv, start)

        def copy() -> None:
            self._stream(lease, blocks, targets)
            self._run(lease, self._copies(self.held.ranges, blocks, targets))

        return blocks.stop * self._context.span if self._land(lease, copy, blocks) else 0

    def read_layers(self, kv: Callable[[], EngineKV], start: int) -> LayerLoad:
        """A stream arrives whole before the first layer. The rest is copied layer by layer."""
        lease, num_layers = self._unread(), self._context.layout.num_layers
        blocks, targets = self._targets(kv(), start) if lease else (range(0), [])
        copies = self._copies(self.held.ranges, blocks, targets) if lease else []

        def land(layer: int) -> bool:
            def copy() -> None:
                assert lease is not None
                if layer == 0:
                    self._stream(lease, blocks, targets)
                self._run(lease, [each.of_layer(layer) for each in copies])

            completed = blocks if layer == num_layers - 1 else None
            return lease is not None and self._land(lease, copy, completed)

        load = LayerLoad(blocks.stop * self._context.span, num_layers, self._context.gpu, land)
        self._layer_load = self._layer_load or load
        return load

    def close(self) -> None:
        if self._layer_load:
            self._layer_load._stop()
        self._release()

    def _unread(self) -> SessionLease | None:
        return None if self._layer_load else self._lease

    def _targets(self, kv: EngineKV, start: int) -> tuple[range, _Targets]:
        """Returns the blocks to copy, and their targets, having checked their room."""
        stop, layout = self.held.num_blocks, self._context.layout
        if all(part.tail is None for part in layout.parts):
            stop = min(stop, kv.room() or 0)
        blocks, targets = (
            range(min(start // self._context.span, stop), stop),
            kv.at(stop * layout.block_size),
        )
        for part, target in zip(layout.parts, targets, strict=True):
            _require_room(part, target, blocks)
        pairs = list(zip(layout.parts, targets, strict=True))
        if (source := self.held.source) is None:
            return blocks, [[pair] for pair in pairs]
        profile, by_tag = self._context.profile, {part.slice.tag(): (part, t) for part, t in pairs}
        ours = [each for each in profile.pages if each.tag in by_tag]
        return blocks, [
            [
                reslice(*by_tag[own.tag], each.heads, each.page_bytes)
                for own in ours
                if own.overlaps(each)
            ]
            for each in source.sources_of(profile, by_tag)
        ]

    def _copies(self, ranges: Sequence[Range], blocks: range, targets: _Targets) -> list[Copy]:
        copies = []
        for each in ranges:
            wanted = slice(*(bisect_left(each.blocks, end) for end in (blocks.start, blocks.stop)))
            for part, target in targets[each.slice_number]:
                copies += copies_of(
                    part, target, each.tier, each.offsets[wanted], each.blocks[wanted]
                )
        return copies

    def _run(self, lease: SessionLease, copies: Sequence[Copy]) -> None:
        for copy in copies:
            began_at = time.monotonic()
            copy.run(lease.session, self._context.gpu, to_pool=False)
            if copy.tier > POOL:
                self._host_s += time.monotonic() - began_at

    def _stream(self, lease: SessionLease, blocks: range, targets: _Targets) -> None:
        """Each call validates the delivery before it. The load's next call validates the last."""
        if not self.held.streamed_bytes:
            return
        session, pulled, is_last = lease.session, Counter(self.held.pulled_bytes), False
        try:
            while not is_last:
                delivery = session.slow_calls.next_ranges(
                    session.id, lease.number, blocks.start, blocks.stop
                )
                if delivery.failure:
                    raise TransferError("the stream has ended early", delivery.failure)
                self._run(lease, self._copies(delivery.ranges, blocks, targets))
                for transport, num_bytes in delivery.pulled_bytes.items():
                    self._context.counters.add(f"pulled_bytes.{transport}", num_bytes)
                pulled.update(delivery.pulled_bytes)
                is_last = delivery.is_last
        finally:
            self.pulled_bytes.clear()  # in place, since the caller may have kept a reference
            self.pulled_bytes.update(pulled)
        # This gives the window back before what may be a long copy from the shard's own tiers.
        if self.held.ranges and not session.calls.renew(session.id, lease.number):
            raise TransferError("the lease ran out during the copy", "lease")

    def _land(self, lease: SessionLease, copy: Callable[[], None], completed: range | None) -> bool:
        """Copies and then validates. `completed` is given with the load's last copy."""
        context, session = self._context, lease.session
        try:
            copy()
            if not (
                session.calls.renew(session.id, lease.number)
                if completed is None
                else self._release(len(completed) * context.span)
            ):
                raise TransferError("the lease ran out during the copy", "lease")
        except TransferError as error:
            what = "failed_loads" if error.reason == "lease" else "failed_pulls"
            context.counters.add(f"{what}.{error.reason}")
            self.failure = error.reason
        except Exception as error:
            context.count_failure("failed_loads", error)
            self.failure = "shard" if isinstance(error, UnavailableError) else "copy"
        except BaseException:
            self._release()  # or a second read would go on from the middle of the stream
            raise
        if self.failure:
            self._release()
        elif completed is not None and completed.stop:
            context.counters.add("loaded_tokens", completed.stop * context.span)
            self.copied_tokens = len(completed) * context.span
        return not self.failure

    def _release(self, copied_tokens: int = 0) -> bool:
        lease, self._lease = self._lease, None
        try:
            return lease is not None and lease.session.calls.end_load(
                lease.session.id, lease.number, self._host_s, TenantHit(self._tenant, copied_tokens)
            )
        except KVClusterError:
            return False


def _require_room(part: Part, target: Blocks, blocks: range) -> None:
    first = max(needed(part.tail, blocks.stop).start, blocks.start)
    ids = target.ids[first : blocks.stop]
    if len(ids) < blocks.stop - first or (not isinstance(ids, range) and None in ids):
        raise MismatchError(
            f"kv has no room for blocks {first} to {blocks.stop - 1} of its {part.kind} layers"
        )
