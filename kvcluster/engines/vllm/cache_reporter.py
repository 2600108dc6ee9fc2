"""Tells the engine's shard, in the background, what vLLM's own prefix cache holds."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from kvcluster.background import Loop
from kvcluster.client.adapters import ClusterControls
from kvcluster.client.cluster import Cluster
from kvcluster.engines.vllm.cache_mirror import CacheMirror
from kvcluster.errors import KVClusterError
from kvcluster.keys.hasher import BlockHasher
from kvcluster.keys.ranks import SLICE_TAG_BYTES
from kvcluster.protocol.engine import CacheChanges

_PERIOD_S = 0.1
_CALL_EVERY_S = 1.0  # with no changes too, which is how an idle engine learns of a shard's restart
_IDS_PER_CALL = 4096


class CacheReporter:
    """It sends only changes while every call succeeds. After any that does not, it starts a new
    listing with all that the mirror has."""

    def __init__(
        self,
        mirror: CacheMirror,
        worker: str,
        cluster: Callable[[], Cluster | None],
        weights: Callable[[], str | None],
    ) -> None:
        """`cluster` and `weights` return the current ones, or None while there are none."""
        self.note_computed = mirror.note_computed
        self._mirror = mirror
        self._worker = worker
        self._cluster = cluster
        self._current_weights = weights
        self._weights: str | None = None
        self._hasher: BlockHasher | None = None
        self._tag: bytes | None = None
        """Set while the shard's listing is equal to the mirror."""
        self._num_resets = self._num_resets_seen = 0
        self._next_call_at = 0.0
        self.loop = Loop("own-cache", self.report, _PERIOD_S)

    def note_reset(self) -> None:
        """vLLM has emptied its cache."""
        self._num_resets += 1

    def report(self) -> None:
        weights, num_resets, cluster = self._current_weights(), self._num_resets, self._cluster()
        has_new_weights = weights not in (None, self._weights)
        if has_new_weights:
            self._weights, self._hasher = weights, None
        if has_new_weights or num_resets != self._num_resets_seen:
            self._mirror.clear()
            self._num_resets_seen, self._tag, self._next_call_at = num_resets, None, 0.0
        controls = ClusterControls(cluster) if cluster else None
        if controls and weights and not self._hasher:
            self._hasher = controls.hasher_of(self._worker, weights)
        tag, self._tag = self._tag, None
        removed = self._mirror.take_removed()
        added = self._mirror.take_added(self._hasher if weights else None)
        if time.monotonic() < self._next_call_at and not (tag and (added or removed)):
            self._tag = tag
        elif controls and self._weights:
            self._next_call_at = time.monotonic() + _CALL_EVERY_S
            used = tag or os.urandom(SLICE_TAG_BYTES)
            calls = _in_calls(used, removed, added) if tag else self._everything(used)
            with contextlib.suppress(KVClusterError):  # the ranks report a shard's outage
                if all(controls.list_own_cache(self._worker, self._weights, c) for c in calls):
                    self._tag = used

    def _everything(self, tag: bytes) -> Iterator[CacheChanges]:
        """The first call is empty, so that a shard that is away costs next to nothing."""
        yield CacheChanges(tag=tag, is_first=True)
        yield from _in_calls(tag, [], self._mirror.ids())


def _in_calls(tag: bytes, removed: list[bytes], added: list[bytes]) -> Iterator[CacheChanges]:
    """Yields at least one. Removals lead, since a block may have gone and come back."""
    for start in range(0, len(removed), _IDS_PER_CALL):
        yield CacheChanges(tag=tag, removed=removed[start : start + _IDS_PER_CALL])
    for start in range(0, len(added) or not removed, _IDS_PER_CALL):
        yield CacheChanges(tag=tag, added=added[start : start + _IDS_PER_CALL])
