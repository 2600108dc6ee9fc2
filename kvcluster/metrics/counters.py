"""Named counts, safe to add to from any thread."""

import threading
from collections import Counter, deque

_MAX_TIMES = 10_000


class Counters:
    """A name is `what` or `what.label`, as in `pulled_bytes.tcp`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._times: deque[tuple[str, float]] = deque(maxlen=_MAX_TIMES)

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            with self._lock:
                self._counts[name] += amount

    def time(self, transport: str, seconds: float) -> None:
        """Keeps a transfer's time for `take_times`. If nobody takes them, the oldest are lost."""
        with self._lock:
            self._times.append((transport, seconds))

    def take_times(self) -> list[tuple[str, float]]:
        with self._lock:
            times = list(self._times)
            self._times.clear()
        return times

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(sorted(self._counts.items()))
