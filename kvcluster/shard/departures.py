"""Remembers why a shard's latest pages went, for `kvcluster explain`."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable

_REMEMBERED = 1 << 15  # of each cause, about 5 MiB


class Departures:
    """The caller serialises calls."""

    def __init__(self) -> None:
        # Apart, so that one large invalidation does not push every eviction out.
        self._by_cause: dict[str, deque[tuple[bytes, float]]] = {
            cause: deque(maxlen=_REMEMBERED) for cause in ("evicted", "invalidated")
        }

    def on_eviction(self, then: Callable[[bytes], None]) -> Callable[[bytes], None]:
        remember = self._by_cause["evicted"].append

        def evicted(key: bytes) -> None:
            remember((key, time.monotonic()))
            then(key)

        return evicted

    def invalidated(self, keys: Iterable[bytes]) -> None:
        now = time.monotonic()
        self._by_cause["invalidated"].extend((key, now) for key in keys)

    def recall(self, keys: Collection[bytes]) -> list[tuple[float, str]]:
        """How many seconds ago, and why, for each time that one of them went."""
        wanted, now = set(keys), time.monotonic()
        return [
            (now - at, cause)
            for cause, departed in self._by_cause.items()
            for key, at in departed
            if key in wanted
        ]
