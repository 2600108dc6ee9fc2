"""Remembers why a shard's latest pages went, for `kvcluster explain`."""

import time
from array import array
from collections.abc import Callable, Collection, Iterable

_REMEMBERED = 1 << 15  # of each cause, in 512 KiB


class _Ring:
    """Keys by their 64-bit hashes, which will do for an explanation."""

    def __init__(self) -> None:
        self.hashes, self.times = array("q"), array("d")
        self._oldest = 0

    def add(self, key: bytes) -> None:
        if len(self.hashes) < _REMEMBERED:
            self.hashes.append(hash(key))
            self.times.append(time.monotonic())
        else:
            self.hashes[self._oldest], self.times[self._oldest] = hash(key), time.monotonic()
            self._oldest = (self._oldest + 1) % _REMEMBERED


class Departures:
    """The caller serialises calls."""

    def __init__(self) -> None:
        # Apart, so that one large invalidation does not push every eviction out.
        self._by_cause = {"evicted": _Ring(), "invalidated": _Ring()}

    def on_eviction(self, then: Callable[[bytes], None]) -> Callable[[bytes], None]:
        remember = self._by_cause["evicted"].add

        def evicted(key: bytes) -> None:
            remember(key)
            then(key)

        return evicted

    def invalidated(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._by_cause["invalidated"].add(key)

    def recall(self, keys: Collection[bytes]) -> list[tuple[float, str]]:
        """How many seconds ago, and why, for each time that one of them went."""
        wanted, now = set(map(hash, keys)), time.monotonic()
        return [
            (now - at, cause)
            for cause, ring in self._by_cause.items()
            for hashed, at in zip(ring.hashes, ring.times, strict=True)
            if hashed in wanted
        ]
