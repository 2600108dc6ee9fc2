"""The workers that a shard has lately refused to attach, for `doctor` and the metrics."""

import threading
from collections.abc import Callable

RECENT_S = 30.0
"""A refused engine tries again every few seconds, so an older refusal's engine has gone."""
MAX_WORKERS = 16
_MAX_NAME = 100
_MAX_CAUSE = 300


class Refusals:
    """Keeps the latest few, since every heartbeat carries them. Safe from many threads."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[float, str]] = {}

    def add(self, worker: str, cause: str) -> None:
        with self._lock:
            self._latest.pop(worker[:_MAX_NAME], None)
            self._latest[worker[:_MAX_NAME]] = self._clock(), cause[:_MAX_CAUSE]
            if len(self._latest) > MAX_WORKERS:
                del self._latest[next(iter(self._latest))]

    def remove(self, worker: str) -> None:
        with self._lock:
            self._latest.pop(worker[:_MAX_NAME], None)

    def recent(self) -> dict[str, str]:
        """Returns the latest cause, by worker."""
        since = self._clock() - RECENT_S
        with self._lock:
            return {worker: cause for worker, (at, cause) in self._latest.items() if at > since}
