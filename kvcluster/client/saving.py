"""One save: reserve, write whole or layer by layer, commit."""

import contextlib
from collections.abc import Sequence

import torch

from kvcluster.client.pages import RankContext, copies_of
from kvcluster.client.save_plan import SavePlan
from kvcluster.client.session import SessionKeeper, SessionLease
from kvcluster.copy.paged import Blocks, EngineKV, PagedKV
from kvcluster.errors import KVClusterError
from kvcluster.pool.parts import Part
from kvcluster.protocol.engine import Chain, Reserved


class Saving:
    """`Worker.save_layers` makes one. It commits only if every layer was written."""

    def __init__(self, context: RankContext, plan: SavePlan, position: int) -> None:
        self.tokens = 0
        """After the `with` block: what `Worker.save` would have returned."""
        self._context = context
        self._plan = plan
        self._position = position
        self._lease: SessionLease | None = None
        self._reserved: Reserved | None = None
        self._unwritten = {plane.layer for part in context.layout.parts for plane in part.planes}

    def write(self, layer: int, kv: PagedKV | Sequence[torch.Tensor]) -> None:
        """Copies one layer, given as its own tensors or within a `PagedKV`."""
        layout = self._context.layout.of_layer(layer)
        own = PagedKV([kv.layers[layer]], kv.block_ids) if isinstance(kv, PagedKV) else [kv]
        self._write(layout.parts, EngineKV(own, layout).at(self._position))
        self._unwritten.discard(layer)

    def _write_all(self, sources: Sequence[Blocks]) -> None:
        self._write(self._context.layout.parts, sources)
        self._unwritten.clear()

    def _begin(self, sessions: SessionKeeper, chain: Chain, stack: contextlib.ExitStack) -> None:
        plan = self._plan
        if not plan.pages:
            self._reserved = Reserved([], 0)
            return
        try:
            session = sessions.current()
            number = stack.enter_context(session.lease())
            self._reserved = session.calls.begin_save(
                session.id, number, chain, plan.pages, plan.stops()
            )
        except KVClusterError as error:
            self._context.count_failure("failed_saves", error)
            return
        if self._reserved.ranges:
            self._lease = SessionLease(session, number)
            stack.callback(self._abort)

    def _write(self, parts: Sequence[Part], sources: Sequence[Blocks]) -> None:
        if self._lease is None or self._reserved is None:
            return
        given = {part.slice: (part, source) for part, source in zip(parts, sources, strict=True)}
        for each in self._reserved.ranges:
            if found := given.get(self._context.layout.parts[each.slice_number].slice):
                copies = copies_of(*found, each.tier, each.offsets, each.blocks)
                try:
                    for copy in copies:
                        copy.run(self._lease.session, self._context.gpu, to_pool=True)
                except Exception as error:
                    self._context.count_failure("failed_saves", error)
                    self._abort()
                    return

    def _commit(self, awaits_index: bool) -> None:
        reserved, lease, counters = self._reserved, self._lease, self._context.counters
        if reserved is None:
            return
        if lease is not None:
            if self._unwritten:
                counters.add("failed_saves.incomplete")
                return
            self._lease = None
            try:
                if not lease.session.calls.commit_save(
                    lease.session.id, lease.number, awaits_index
                ):
                    counters.add("failed_saves.lease")
                    return
            except KVClusterError as error:
                self._context.count_failure("failed_saves", error)
                return
        plan, span = self._plan, self._context.span
        written = set[int]().union(*(each.blocks for each in reserved.ranges))
        counters.add("saved_tokens", len(written) * span)
        counters.add("dropped_tokens", plan.num_blocks_in(plan.pages[reserved.num_pages :]) * span)
        self.tokens = plan.resumable_blocks(reserved.num_pages) * span

    def _abort(self) -> None:
        lease, self._lease, self._reserved = self._lease, None, None
        if lease is not None:
            with contextlib.suppress(KVClusterError):  # then the next beat frees it
                lease.session.calls.abort_save(lease.session.id, lease.number)
