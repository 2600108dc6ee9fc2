"""One save: reserve, write whole or layer by layer, commit."""

import contextlib
from collections.abc import Sequence

import torch

from kvcluster.client.hit import Lease
from kvcluster.client.pages import Copy, Port
from kvcluster.client.save_plan import SavePlan
from kvcluster.client.session import SessionKeeper
from kvcluster.copy.paged import Blocks, EngineKV, PagedKV
from kvcluster.errors import KVClusterError
from kvcluster.pool.parts import Part
from kvcluster.protocol.engine import Chain, Reserved


class Saving:
    """`Worker.save_layers` makes one. It commits only if every layer was written."""

    def __init__(self, port: Port, plan: SavePlan, position: int) -> None:
        self.tokens = 0
        """After the `with` block: what `Worker.save` would have returned."""
        self._port = port
        self._plan = plan
        self._position = position
        self._lease: Lease | None = None
        self._reserved: Reserved | None = None
        self._unwritten = {plane.layer for part in port.layout.parts for plane in part.planes}

    def write(self, layer: int, kv: PagedKV | Sequence[torch.Tensor]) -> None:
        """Copies one layer, given as its own tensors or within a `PagedKV`."""
        layout = self._port.layout.of_layer(layer)
        own = PagedKV([kv.layers[layer]], kv.block_ids) if isinstance(kv, PagedKV) else [kv]
        self._write(layout.parts, EngineKV(own, layout).at(self._position))
        self._unwritten.discard(layer)

    def _write_all(self, sources: Sequence[Blocks]) -> None:
        self._write(self._port.layout.parts, sources)
        self._unwritten.clear()

    def _reserve(self, sessions: SessionKeeper, chain: Chain, stack: contextlib.ExitStack) -> None:
        if not self._plan.pages:
            self._reserved = Reserved({}, 0)
            return
        try:
            session = sessions.current()
            number = stack.enter_context(session.lease())
            self._reserved = session.calls.reserve(session.id, number, chain, self._plan.pages)
        except KVClusterError as error:
            self._port.count_failure("failed_saves", error)
            return
        if self._reserved.offsets:
            self._lease = Lease(session, number)
            stack.callback(self._abandon)

    def _write(self, parts: Sequence[Part], sources: Sequence[Blocks]) -> None:
        if self._lease is None or self._reserved is None:
            return
        writes = [(*self._plan.pages[n], offset) for n, offset in self._reserved.offsets.items()]
        rows = {part.slice: row for row, part in enumerate(self._port.layout.parts)}
        for part, source in zip(parts, sources, strict=True):
            row = rows[part.slice]
            offsets = [offset for _, own, offset in writes if own == row]
            ids = [source.place(block) for block, own, _ in writes if own == row]
            try:
                Copy(part, source.planes, offsets, ids).run(
                    self._lease.session.pool.memory, to_pool=True
                )
            except Exception as error:
                self._port.count_failure("failed_saves", error)
                self._abandon()
                return

    def _commit(self) -> None:
        reserved, lease, counters = self._reserved, self._lease, self._port.counters
        if reserved is None:
            return
        if lease is not None:
            if self._unwritten:
                counters.add("failed_saves.incomplete")
                return
            self._lease = None
            try:
                if not lease.session.calls.commit(lease.session.id, lease.number):
                    counters.add("failed_saves.lease")
                    return
            except KVClusterError as error:
                self._port.count_failure("failed_saves", error)
                return
        pages, span = self._plan.pages, self._port.span
        counters.add("saved_tokens", len({pages[n][0] for n in reserved.offsets}) * span)
        counters.add("dropped_tokens", len({b for b, _ in pages[reserved.num_pages :]}) * span)
        self.tokens = self._plan.resumable_blocks(reserved.num_pages) * span

    def _abandon(self) -> None:
        lease, self._lease, self._reserved = self._lease, None, None
        if lease is not None:
            with contextlib.suppress(KVClusterError):  # then the next beat frees it
                lease.session.calls.release(lease.session.id, lease.number)
