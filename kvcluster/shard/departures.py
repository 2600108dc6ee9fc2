"""Remembers why a shard's latest pages went, for `kvcluster explain`."""

import time
from array import array
from collections.abc import Collection, Iterable

from kvcluster.store.records import DISK, Event, Removed

_REMEMBERED = 1 << 15  # of each cause, in 512 KiB
_CAUSES = ("evicted", "invalidated", "evicted.disk", "invalidated.disk", "damaged.disk")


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
        self._by_cause = {cause: _Ring() for cause in _CAUSES}

    def hear(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Removed):
                cause = f"{event.cause}.disk" if event.tier == DISK else event.cause
                if ring := self._by_cause.get(cause):
                    ring.add(event.keys)

    def recall(self, keys: Collection[bytes]) -> list[tuple[float, str]]:
        """How many seconds ago, and why, for each time that one of them went. The cause ends in
        `.disk` if it left the disk."""
        wanted, now = set(map(hash, keys)), time.monotonic()
        return [
            (now - at, cause)
            for cause, ring in self._by_cause.items()
            for hashed, at in zip(ring.hashes, ring.times, strict=True)
            if hashed in wanted
        ]
