"""Remembers why a shard's latest pages went, for `kvcluster explain`."""

import time
from array import array
from collections.abc import Collection, Iterable

from kvcluster.store.records import Event, Removed

_REMEMBERED = 1 << 15  # of each cause, in 512 KiB


class _Ring:
    """Keys by their 64-bit hashes, which will do for an explanation."""

    def __init__(self) -> None:
        self.hashes, self.times = array("q"), array("d")

    def add(self, keys: Collection[bytes]) -> None:
        self.hashes.extend(map(hash, keys))
        self.times += array("d", [time.monotonic()]) * len(keys)
        if len(self.hashes) > _REMEMBERED * 17 // 16:  # so that it shifts the rest only at times
            del self.hashes[:-_REMEMBERED], self.times[:-_REMEMBERED]


class Departures:
    """The caller serialises calls."""

    def __init__(self) -> None:
        # Apart, so that one large invalidation does not push every eviction out.
        self._by_cause = {"evicted": _Ring(), "invalidated": _Ring(), "damaged": _Ring()}

    def hear(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Removed) and event.cause in self._by_cause:
                self._by_cause[event.cause].add(event.keys)

    def recall(self, keys: Collection[bytes]) -> list[tuple[float, str]]:
        """How many seconds ago, and why, for each time that one of them went."""
        wanted, now = set(map(hash, keys)), time.monotonic()
        return [
            (now - at, cause)
            for cause, ring in self._by_cause.items()
            for hashed, at in zip(ring.hashes, ring.times, strict=True)
            if hashed in wanted
        ]
