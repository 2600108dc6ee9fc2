"""An engine's handle on the cache: save, and load."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Self

from kvcluster.client.session import Session, SessionKeeper
from kvcluster.errors import KVClusterError, MismatchError, RequestHashError, one_line
from kvcluster.index.records import Geometry, Profile, RankRecord, ShardRecord
from kvcluster.keys.hasher import BlockHasher, BlockHashes
from kvcluster.keys.namespace import Namespace
from kvcluster.keys.ranks import Slice
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.layout import PageLayout
from kvcluster.shard.api import Attachment, Chain, Held
from kvcluster.store.records import Origin
from kvcluster.transfer.engine_copy import copy_pages
from kvcluster.transfer.gpus import visible_gpus
from kvcluster.transfer.paged import Layers, PagedKV, as_blocks, empty_layers

logger = logging.getLogger(__name__)


class Hit:
    """A prefix that is leased in the worker's own shard. `Worker.hold` makes one."""

    def __init__(
        self, layout: PageLayout, counters: Counters, held: Held, lease: tuple[Session, int] | None
    ) -> None:
        self.tokens = len(held.offsets) * layout.block_size
        self.pulled_bytes = held.pulled_bytes
        """What other shards sent for it, by transport: `mapped`, `nccl` or `tcp`."""
        self._layout = layout
        self._counters = counters
        self._offsets = held.offsets
        self._lease = lease if held.offsets else None

    def read(self, kv: PagedKV | Layers) -> int:
        """Copies as much of the prefix as `kv` has room for, once. Returns the tokens copied.

        On 0, compute everything: a failed copy may have left anything in `kv`.
        """
        blocks = as_blocks(kv, self._layout)
        if self._lease is None:
            return 0
        memory = self._lease[0].pool.memory
        offsets = self._offsets[: len(blocks.ids)]
        try:
            copy_pages(memory, blocks.planes, offsets, blocks.ids[: len(offsets)], to_pool=False)
        except Exception as error:
            _count_failure(self._counters, "failed_loads", error)
            self._release()
            return 0
        if not self._release():
            self._counters.add("failed_loads.lease")
            return 0
        num_tokens = len(offsets) * self._layout.block_size
        self._counters.add("loaded_tokens", num_tokens)
        return num_tokens

    def _release(self) -> bool:
        lease, self._lease = self._lease, None
        if lease is None:
            return False
        session, number = lease
        try:
            return session.calls.release(session.id, number)
        except KVClusterError:
            return False


class Worker:
    """Made by `Cluster.attach`. Safe from many threads.

    A failure of the cache, or a request that cannot be keyed, is a miss counted in `stats`.
    Tensors of the wrong shape or type are a mistake, and raise `MismatchError`.
    """

    def __init__(
        self,
        name: str,
        shard: ShardRecord,
        model: ModelSpec,
        endpoint: str | None,
        labels: dict[str, str],
    ) -> None:
        self.name = name
        self.model = model
        self.shard = shard.name
        self.block_size = shard.block_size
        self._gpu = shard.placement.gpu
        self._counters = Counters()
        self._layout = PageLayout.of(model, shard.block_size)
        namespace = Namespace.of(model, shard.block_size)
        self._hasher = BlockHasher(namespace)
        self._origin = Origin(namespace.digest())
        slices = tuple(Slice.whole(number, group) for number, group in enumerate(model.groups))
        profile = Profile(namespace, tuple(each.tag() for each in slices))
        rank = RankRecord(
            worker=name, rank=0, num_ranks=1, endpoint=endpoint, labels=labels, profile=profile
        )
        attachment = Attachment(rank=rank, geometry=Geometry(model, self._layout), slices=slices)
        self._sessions = SessionKeeper(shard, attachment)

    def save(self, request: Request, kv: PagedKV | Layers) -> int:
        """Stores the whole blocks that both `request` and `kv` cover, skipping those it has.

        Returns how many of the request's first tokens the shard now holds. `kv` may be reused
        as soon as it returns.
        """
        blocks = as_blocks(kv, self._layout)
        self._counters.add("saves")
        hashes = self._hash(request)
        if hashes is None or not (num_blocks := min(hashes.num_blocks, len(blocks.ids))):
            return 0
        chain = Chain(hashes.first(num_blocks), self._origin)
        try:
            session = self._sessions.current()
            with session.lease() as lease:
                reserved = session.calls.reserve(session.id, lease, chain)
                if reserved.offsets:
                    offsets = list(reserved.offsets.values())
                    ids = [blocks.ids[position] for position in reserved.offsets]
                    copy_pages(session.pool.memory, blocks.planes, offsets, ids, to_pool=True)
                    if not session.calls.commit(session.id, lease):
                        self._counters.add("failed_saves.lease")
                        return 0
        except Exception as error:
            _count_failure(self._counters, "failed_saves", error)
            return 0
        self._counters.add("saved_tokens", len(reserved.offsets) * self.block_size)
        self._counters.add("dropped_tokens", (num_blocks - reserved.num_pages) * self.block_size)
        return reserved.num_pages * self.block_size

    def load(self, request: Request, kv: PagedKV | Layers) -> int:
        """Fills the start of `kv` with the longest cached prefix, from any shard.

        Returns its length in tokens, which is always less than the request's. Compute the rest.
        """
        with self.hold(request) as hit:
            return hit.read(kv)

    @contextlib.contextmanager
    def hold(self, request: Request) -> Iterator[Hit]:
        """`load` in two steps, for an engine that allocates once it knows `hit.tokens`."""
        self._counters.add("loads")
        with contextlib.ExitStack() as stack:
            held, lease = Held([], {}), None
            hashes = self._hash(request)
            if hashes and hashes.num_loadable_blocks:
                chain = Chain(hashes.first(hashes.num_loadable_blocks), self._origin)
                try:
                    session = self._sessions.current()
                    lease = (session, stack.enter_context(session.lease()))
                    held = session.slow_calls.hold(session.id, lease[1], chain)
                except KVClusterError as error:
                    _count_failure(self._counters, "failed_loads", error)
            if held.failure:
                self._counters.add(f"failed_pulls.{held.failure}")
            for transport, num_bytes in held.pulled_bytes.items():
                self._counters.add(f"pulled_bytes.{transport}", num_bytes)
            hit = Hit(self._layout, self._counters, held, lease)
            stack.callback(hit._release)
            yield hit

    def empty_kv(self, num_tokens: int) -> Layers:
        """A zeroed `(K, V)` for each layer, each `(num_tokens, heads, head_dim)`, by the shard."""
        return empty_layers(
            self._layout, num_tokens, visible_gpus().index(self._gpu) if self._gpu else None
        )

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

    def _hash(self, request: Request) -> BlockHashes | None:
        try:
            return self._hasher.hash(request)
        except RequestHashError as error:
            self._counters.add(f"uncacheable.{error.reason}")
            return None


def _count_failure(counters: Counters, what: str, error: Exception) -> None:
    if isinstance(error, KVClusterError) and not isinstance(error, MismatchError):
        counters.add(f"{what}.shard")  # the session keeper logs an outage, once
    else:
        counters.add(f"{what}.copy")
        logger.warning("%s: %s", what.replace("_", " "), one_line(error))
