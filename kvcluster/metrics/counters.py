"""Named counts, safe to add to from any thread."""

import threading
from collections import Counter


class Counters:
    """A name is `what` or `what.label`, as in `pulled_bytes.tcp`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            with self._lock:
                self._counts[name] += amount

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(sorted(self._counts.items()))
