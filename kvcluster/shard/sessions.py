"""The ranks attached to a shard, and their loads and saves."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kvcluster.config.urls import redact
from kvcluster.errors import UnavailableError
from kvcluster.metrics.engine_counts import EngineCounts
from kvcluster.protocol.engine import Attachment, Chain, Held, Reserved
from kvcluster.protocol.records import Geometry, Profile, RankRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.link_speeds import Gauges
from kvcluster.shard.loader import Loader
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.reader import Reader
from kvcluster.store.records import LeaseId

_EXIT_GRACE_S = 1.0  # a dying process's socket may close before its last kernel ends


@dataclass
class _Session:
    reader: Reader
    heard_at: float


class Roster:
    """Who is attached, and whose pages remain."""

    def __init__(self, contents: Contents, lapse_s: float) -> None:
        self._contents = contents
        self._lapse_s = lapse_s
        self._lock = threading.Lock()
        self._sessions: dict[bytes, _Session] = {}
        self._profiles: dict[Profile, bytes] = {}

    def add(self, session: bytes, attachment: Attachment) -> None:
        profile = attachment.rank.profile
        with self._lock:
            self._sessions[session] = _Session(
                Reader(attachment.rank, attachment.replicas), time.monotonic()
            )
            self._profiles[profile] = profile.namespace.digest()

    def remove(self, session: bytes) -> bool:
        with self._lock:
            return self._sessions.pop(session, None) is not None

    def hear(self, session: bytes) -> Reader:
        found = self._sessions.get(session)
        if found is None:
            raise UnavailableError("the shard has restarted, or this rank is not attached")
        found.heard_at = time.monotonic()
        return found.reader

    def live_ranks(self) -> tuple[RankRecord, ...]:
        since = time.monotonic() - self._lapse_s
        with self._lock:
            return tuple(
                each.reader.rank for each in self._sessions.values() if each.heard_at > since
            )

    def stored_profiles(self) -> tuple[Profile, ...]:
        if self._contents.geometry is None:
            return ()
        with self._lock, self._contents:
            present = {each for store in self._contents.stores for each in store.pages_by_namespace}
            stored = tuple(p for p, digest in self._profiles.items() if digest in present)
            kept = {*stored, *(each.reader.rank.profile for each in self._sessions.values())}
            self._profiles = {p: digest for p, digest in self._profiles.items() if p in kept}
        return stored


class EngineService:
    """Implements `EngineApi`."""

    def __init__(
        self,
        incarnation: bytes,
        contents: Contents,
        roster: Roster,
        loader: Loader,
        publisher: Publisher,
        agree: Callable[[Geometry], Geometry],
        lease_s: float,
        index_url: str,
        gauges: Gauges,
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._roster = roster
        self._loader = loader
        self._publisher = publisher
        self._agree = agree
        self._lease_s = lease_s
        self._index_url = index_url
        self._gauges = gauges
        self._has_pulled = False
        self.counts = EngineCounts()

    def index_url(self) -> str | None:
        return self._index_url if self._index_url == redact(self._index_url) else None

    def confirm(self, rank: RankRecord, block_hashes: list[bytes]) -> int:
        return self._loader.confirm(Reader(rank, ()), block_hashes)

    def attach(self, session: bytes, attachment: Attachment) -> None:
        if not session.startswith(self._incarnation):
            raise UnavailableError("the shard has restarted since its pool was mapped")
        # The deployment takes the first engine's shapes, but a later engine has its own weights.
        proposed = attachment.geometry
        proposed = replace(proposed, model=replace(proposed.model, weights=None))
        geometry = self._contents.geometry or self._agree(proposed)
        self._contents.adopt(geometry)
        geometry.layout.require_same(attachment.geometry.layout)
        self._roster.add(session, attachment)
        self._publisher.sync(wait=True, record_changed=True)

    def detach(self, session: bytes) -> None:
        if self._roster.remove(session):
            self.counts.forget(session)
            self._gauges.keep_only({rank.worker for rank in self._roster.live_ranks()})
            self._publisher.sync(wait=True, record_changed=True)

    def exited(self, session: bytes) -> None:
        self.detach(session)
        if self._contents.geometry is not None:
            with self._contents as store:
                store.owner_exited(session, _EXIT_GRACE_S)

    def beat(self, session: bytes, held: list[int], next_lease: int) -> None:
        self._roster.hear(session)
        with self._contents as store:
            store.keep_only(session, set(held), next_lease)

    def count(self, session: bytes, totals: dict[str, int]) -> None:
        self._roster.hear(session)
        self.counts.update(session, totals)

    def prefills_at(self, session: bytes, tokens_per_s: float) -> None:
        worker, speeds = self._roster.hear(session).rank.worker, self._gauges.prefill
        if 0 < tokens_per_s < math.inf:
            is_first, speeds[worker] = worker not in speeds, tokens_per_s
            if is_first:
                self._publisher.sync(wait=False, record_changed=True)

    def hold(self, session: bytes, lease: int, chain: Chain) -> Held:
        held = self._loader.hold(LeaseId(session, lease), self._roster.hear(session), chain)
        if held.pulled_bytes:
            self._has_pulled = True
        return held

    def reserve(
        self, session: bytes, lease: int, chain: Chain, pages: list[tuple[int, int]]
    ) -> Reserved:
        rows = self._roster.hear(session).own_keys(chain.block_hashes)
        keys = [rows[row][block] for block, row in pages]
        # Again under the lock: a reservation made after its owner's exit would never end.
        check = partial(self._roster.hear, session)
        with self._contents as store:
            if self._contents.is_draining:
                return Reserved(
                    {}, next((n for n, k in enumerate(keys) if k not in store), len(keys))
                )
            # A page that is only below is written again. That is faster than promoting it, needs
            # no demotion later, and keeps the new tail from outliving it.
            offsets = (
                self._contents.reserve(LeaseId(session, lease), keys, chain, check=check) or {}
            )
            lacking = (n for n, key in enumerate(keys) if n not in offsets and key not in store)
            return Reserved(offsets, next(lacking, len(keys)))

    def commit(self, session: bytes, lease: int) -> bool:
        with self._contents as store:
            committed = store.commit(LeaseId(session, lease))
        self._contents.note_filled()
        self._publisher.sync(wait=True)
        return committed

    def renew(self, session: bytes, lease: int) -> bool:
        with self._contents as store:
            return store.renew(LeaseId(session, lease), self._lease_s)

    def release(self, session: bytes, lease: int) -> bool:
        with self._contents as store:
            held = store.release(LeaseId(session, lease))
        self._contents.nudge.set()
        # Not sooner, when it would take cores from the engine's copy. A heartbeat does it at worst.
        if self._has_pulled:
            self._has_pulled = False
            self._contents.filled.set()
            self._publisher.sync(wait=False)
        return held
