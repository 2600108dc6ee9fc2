"""Lists in the index what attached engines hold in their own prefix caches, for routers alone.

Each listing has a random tag, which one rank's record carries while the listing lasts. A router
counts no other tag, so a listing ends at once, however long the index takes to drop its entries.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from kvcluster.errors import ConfigError
from kvcluster.index.interface import TierKind
from kvcluster.keys.ranks import SLICE_TAG_BYTES, RankHasher
from kvcluster.protocol.engine import CacheChanges
from kvcluster.shard.publisher import Publisher
from kvcluster.shard.roster import Roster

_LAPSE_S = 15.0  # an engine calls every second, but its scheduler may die and leave its ranks


@dataclass
class _Listing:
    tag: bytes
    session: bytes
    heard_at: float


class EngineCaches:
    """Safe from many threads."""

    def __init__(self, roster: Roster, publisher: Publisher, clock: Callable[[], float]) -> None:
        self._roster = roster
        self._publisher = publisher
        self._clock = clock
        self._lock = threading.Lock()
        self._by_worker: dict[str, _Listing] = {}

    def apply(self, worker: str, weights: str, changes: CacheChanges) -> bool:
        """Implements `EngineApi.list_own_cache`."""
        if len(changes.tag) != SLICE_TAG_BYTES:
            raise ConfigError(f"tag must have {SLICE_TAG_BYTES} bytes")
        with self._lock:
            if changes.is_first and (session := self._roster.latest_session(worker, weights)):
                self._end(lambda listing: listing is self._by_worker.get(worker))
                self._by_worker[worker] = _Listing(changes.tag, session, self._clock())
                self._roster.set_cache_tag(session, changes.tag)
            listing = self._by_worker.get(worker)
            if listing is None or listing.tag != changes.tag:
                return False
            listing.heard_at, keys = self._clock(), RankHasher(changes.tag).keys
            self._publisher.note(TierKind.ENGINE, keys(changes.removed), is_stored=False)
            self._publisher.note(TierKind.ENGINE, keys(changes.added), is_stored=True)
        if changes.is_first or changes.added or changes.removed:
            self._publisher.sync(wait=False, record_changed=changes.is_first)
        return True

    def note_detached(self, session: bytes) -> None:
        """Call it once the roster has let the session go."""
        with self._lock:
            self._end(lambda listing: listing.session == session)

    def tidy(self) -> None:
        with self._lock:
            since = self._clock() - _LAPSE_S
            self._end(lambda listing: listing.heard_at < since)

    def _end(self, is_over: Callable[[_Listing], bool]) -> None:
        for worker, listing in list(self._by_worker.items()):
            if is_over(listing):
                del self._by_worker[worker]
                self._roster.set_cache_tag(listing.session, b"")
                self._publisher.forget(TierKind.ENGINE, listing.tag)
