"""The ranks attached to a shard, and the profiles whose pages it holds."""

import threading
import time
from dataclasses import dataclass

from kvcluster.errors import UnavailableError
from kvcluster.protocol.engine import Attachment
from kvcluster.protocol.records import Profile, RankRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.reader import Reader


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
        with self._contents as store, self._lock:
            present = store.namespaces()
            stored = tuple(p for p, digest in self._profiles.items() if digest in present)
            kept = {*stored, *(each.reader.rank.profile for each in self._sessions.values())}
            self._profiles = {p: digest for p, digest in self._profiles.items() if p in kept}
        return stored
