"""An engine's handle on the cache: save, and load."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Self

from kvcluster.client.hit import Hit, copy_part, count_failure
from kvcluster.client.identity import Identity
from kvcluster.client.saving import SavePlan
from kvcluster.client.session import SessionKeeper
from kvcluster.errors import KVClusterError, MismatchError, RequestHashError
from kvcluster.index.records import ShardRecord
from kvcluster.keys.hasher import BlockHasher, BlockHashes
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters
from kvcluster.pool.parts import RankLayout
from kvcluster.shard.api import Chain, Held
from kvcluster.store.invalidation import name_digest
from kvcluster.store.records import Origin
from kvcluster.transfer.gpus import visible_gpus
from kvcluster.transfer.paged import Blocks, EngineKV, Layers, PagedKV, empty_layers


class Worker:
    """One rank of an engine. Made by `Cluster.attach`, and safe from many threads.

    A failure of the cache, or a request that cannot be keyed, is a miss counted in `stats`.
    Tensors of the wrong shape or type are a mistake, and raise `MismatchError`.
    """

    def __init__(self, identity: Identity, shard: ShardRecord) -> None:
        self.name = identity.name
        self.model = identity.model
        self.shard = shard.name
        self.block_size = shard.block_size
        self._gpu = shard.placement.gpu
        self._counters = Counters()
        self._layout = RankLayout.of(identity.model, shard.block_size, identity.rank)
        attachment = identity.attachment(self._layout)
        self._namespace = attachment.rank.profile.namespace
        self._digest = self._namespace.digest()
        self._span = self._namespace.block_size
        self._hasher = BlockHasher(self._namespace)
        self._sessions = SessionKeeper(shard, attachment)

    def save(self, request: Request, kv: PagedKV | Layers, *, tokens: int | None = None) -> int:
        """Stores the whole blocks that both `request` and `kv` cover, skipping those it has.

        `tokens` says how many the engine has read, if not all. Its states must be those after
        exactly so many, and a window tensor may then hold only the last of them.

        Returns the length of the prefix of which this rank's share is now stored. `kv` may be
        reused as soon as it returns.
        """
        began_at, engine = time.monotonic(), EngineKV(kv, self._layout)
        self._counters.add("saves")
        hashes = self._hash(request)
        if hashes is None:
            return 0
        num_blocks, position = self._covered(engine, hashes, tokens)
        sources = engine.at(position)
        plan = SavePlan(
            self._layout.parts, sources, num_blocks, {num_blocks, hashes.num_loadable_blocks}
        )
        try:
            num_stored = self._store(
                plan, sources, self._chain(request, hashes, num_blocks, began_at)
            )
        except Exception as error:
            count_failure(self._counters, "failed_saves", error)
            return 0
        return plan.resumable_blocks(num_stored) * self._span

    def load(self, request: Request, kv: PagedKV | Layers) -> int:
        """Fills the start of `kv` with the longest cached prefix, from any shard.

        Returns its length in tokens, which is always less than the request's. Compute the rest.
        """
        engine = EngineKV(kv, self._layout)
        room = engine.room()
        with self.hold(request, max_tokens=None if room is None else room * self._span) as hit:
            return hit._read(engine)

    @contextlib.contextmanager
    def hold(self, request: Request, *, max_tokens: int | None = None) -> Iterator[Hit]:
        """`load` in two steps, for an engine that allocates once it knows `hit.tokens`."""
        if max_tokens is not None and max_tokens < 0:
            raise MismatchError(f"max_tokens must not be negative, and is {max_tokens}")
        began_at = time.monotonic()
        self._counters.add("loads")
        with contextlib.ExitStack() as stack:
            held, lease = Held(), None
            hashes = self._hash(request)
            num_blocks = hashes.num_loadable_blocks if hashes else 0
            if max_tokens is not None:
                num_blocks = min(num_blocks, max_tokens // self._span)
            if hashes and num_blocks:
                chain = self._chain(request, hashes, num_blocks, began_at)
                try:
                    session = self._sessions.current()
                    lease = (session, stack.enter_context(session.lease()))
                    held = session.slow_calls.hold(session.id, lease[1], chain)
                except KVClusterError as error:
                    count_failure(self._counters, "failed_loads", error)
            if held.failure:
                self._counters.add(f"failed_pulls.{held.failure}")
            for transport, num_bytes in held.pulled_bytes.items():
                self._counters.add(f"pulled_bytes.{transport}", num_bytes)
            hit = Hit(self._layout, self._span, self._counters, held, lease)
            stack.callback(hit._release)
            yield hit

    def empty_kv(self, num_tokens: int) -> Layers:
        """Zeroed tensors for this rank's layers, on its shard's device, with room for so many."""
        gpu = visible_gpus().index(self._gpu) if self._gpu else None
        return empty_layers(self._layout, num_tokens, gpu)

    def stats(self) -> dict[str, int]:
        """This worker's counters. One that is still zero is absent."""
        return self._counters.snapshot()

    def close(self) -> None:
        """Leaves the registry and unmaps the pool. What it saved stays."""
        self._sessions.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _covered(
        self, engine: EngineKV, hashes: BlockHashes, tokens: int | None
    ) -> tuple[int, int]:
        """How many blocks a save is for, and how many tokens this rank has read."""
        has_state = any(part.kind == "state" for part in self._layout.parts)
        if tokens is None and (engine.is_paged or not has_state):
            room = engine.room()
            num_blocks = hashes.num_blocks if room is None else min(hashes.num_blocks, room)
            return num_blocks, num_blocks * self.block_size
        read = hashes.num_tokens if tokens is None else tokens
        num_blocks, room = read // self._span, engine.room(("full", "mla"))
        if not 0 <= read <= hashes.num_tokens or (room is not None and room < num_blocks):
            raise MismatchError(f"the request or kv is shorter than tokens={read}")
        return num_blocks, read if self._span == self.block_size else num_blocks * self.block_size

    def _store(self, plan: SavePlan, sources: Sequence[Blocks], chain: Chain) -> int:
        """Returns how many of the plan's first pages the shard holds."""
        if not plan.pages:
            return 0
        session = self._sessions.current()
        with session.lease() as lease:
            reserved = session.calls.reserve(session.id, lease, chain, plan.pages)
            writes = [
                (*plan.pages[position], offset) for position, offset in reserved.offsets.items()
            ]
            for row, (part, source) in enumerate(zip(self._layout.parts, sources, strict=True)):
                offsets = [offset for _, own, offset in writes if own == row]
                ids = [source.place(block) for block, own, _ in writes if own == row]
                copy_part(session.pool.memory, part, source, offsets, ids, to_pool=True)
            if writes and not session.calls.commit(session.id, lease):
                self._counters.add("failed_saves.lease")
                return 0
        dropped = {block for block, _ in plan.pages[reserved.num_pages :]}
        self._counters.add("saved_tokens", len({block for block, _, _ in writes}) * self._span)
        self._counters.add("dropped_tokens", len(dropped) * self._span)
        return reserved.num_pages

    def _hash(self, request: Request) -> BlockHashes | None:
        try:
            return self._hasher.hash(request)
        except RequestHashError as error:
            self._counters.add(f"uncacheable.{error.reason}")
            return None

    def _chain(
        self, request: Request, hashes: BlockHashes, num_blocks: int, began_at: float
    ) -> Chain:
        origin = Origin(
            self._digest,
            self._namespace.weights,
            name_digest(request.lora),
            name_digest(request.salt),
        )
        return Chain(hashes.first(num_blocks), origin, began_at)
