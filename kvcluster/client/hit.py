"""A prefix that is leased for an engine, and the copy that ends that lease."""

import logging
from collections.abc import Sequence

from kvcluster.client.session import Session
from kvcluster.errors import KVClusterError, MismatchError, one_line
from kvcluster.metrics.counters import Counters
from kvcluster.pool.parts import Part, RankLayout
from kvcluster.shard.api import Held
from kvcluster.store.hits import needed
from kvcluster.transfer import engine_copy
from kvcluster.transfer.extents import PageShape
from kvcluster.transfer.mapping import PoolMemory
from kvcluster.transfer.paged import Blocks, EngineKV, Layers, PagedKV

logger = logging.getLogger(__name__)


class Hit:
    """`Worker.hold` makes one."""

    def __init__(
        self,
        layout: RankLayout,
        span: int,
        counters: Counters,
        held: Held,
        lease: tuple[Session, int] | None,
    ) -> None:
        self.tokens = held.num_blocks * span
        self.pulled_bytes = held.pulled_bytes
        """What other shards sent for it, by transport: `mapped`, `nccl` or `tcp`."""
        self._layout = layout
        self._span = span
        self._counters = counters
        self._held = held
        self._lease = lease if held.num_blocks else None

    def read(self, kv: PagedKV | Layers) -> int:
        """Copies the prefix into `kv`, once. Returns the tokens copied.

        On 0, compute everything: a failed copy may have left anything in `kv`. A model with
        neither windows nor states takes as much of the prefix as `kv` has room for.
        """
        return self._read(EngineKV(kv, self._layout))

    def _read(self, kv: EngineKV) -> int:
        if self._lease is None:
            return 0
        num_blocks, parts = self._held.num_blocks, self._layout.parts
        if all(part.tail is None for part in parts):
            num_blocks = min(num_blocks, num_blocks if (room := kv.room()) is None else room)
        targets = kv.at(num_blocks * self._layout.block_size)
        ids = [
            _ids_for(part, blocks, num_blocks) for part, blocks in zip(parts, targets, strict=True)
        ]
        try:
            for part, blocks, own, offsets in zip(
                parts, targets, ids, self._held.offsets, strict=True
            ):
                copy_part(
                    self._lease[0].pool.memory,
                    part,
                    blocks,
                    offsets[: len(own)],
                    own,
                    to_pool=False,
                )
        except Exception as error:
            count_failure(self._counters, "failed_loads", error)
            self._release()
            return 0
        if not self._release():
            self._counters.add("failed_loads.lease")
            return 0
        self._counters.add("loaded_tokens", num_blocks * self._span)
        return num_blocks * self._span

    def _release(self) -> bool:
        lease, self._lease = self._lease, None
        if lease is None:
            return False
        session, number = lease
        try:
            return session.calls.release(session.id, number)
        except KVClusterError:
            return False


def copy_part(
    memory: PoolMemory,
    part: Part,
    blocks: Blocks,
    offsets: Sequence[int],
    ids: Sequence[int],
    *,
    to_pool: bool,
) -> None:
    page = PageShape(part.page_bytes, part.starts)
    engine_copy.copy_pages(memory, blocks.planes, offsets, ids, to_pool=to_pool, page=page)


def count_failure(counters: Counters, what: str, error: Exception) -> None:
    if isinstance(error, KVClusterError) and not isinstance(error, MismatchError):
        counters.add(f"{what}.shard")  # the session keeper logs an outage, once
    else:
        counters.add(f"{what}.copy")
        logger.warning("%s: %s", what.replace("_", " "), one_line(error))


def _ids_for(part: Part, blocks: Blocks, boundary: int) -> list[int]:
    wanted = needed(part.tail, boundary)
    ids = [each for each in blocks.ids[wanted.start : wanted.stop] if each is not None]
    if len(ids) < len(wanted):
        raise MismatchError(
            f"kv has no room for blocks {wanted.start} to {boundary - 1} of its {part.kind} layers"
        )
    return ids
