"""What the engines attached to one shard have counted."""

import re
import threading
from collections import Counter
from collections.abc import Mapping

from kvcluster.metrics.catalogue import FROM_ENGINES, Series

MAX_LABEL_VALUES = 32
"""Of one metric, beyond its expected ones. The rest are `other`."""
_LABEL_VALUE = re.compile(r"[a-z][a-z0-9_]{0,31}")


class EngineCounts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[Series] = Counter()
        self._reported: dict[bytes, Counter[Series]] = {}
        self._unexpected: dict[str, set[str]] = {name: set() for name in FROM_ENGINES}

    def update(self, session: bytes, counts: Mapping[str, int]) -> None:
        """`counts` are the session's totals, so a repeated or overtaken report adds nothing."""
        with self._lock:
            totals: Counter[Series] = Counter()
            for name, count in counts.items():
                what, _, label = name.partition(".")
                if what in FROM_ENGINES:
                    totals[self._series(what, label)] += count
            reported = self._reported.get(session, Counter())
            self._totals += totals - reported
            self._reported[session] = totals | reported

    def forget(self, session: bytes) -> None:
        with self._lock:
            self._reported.pop(session, None)

    def snapshot(self) -> dict[Series, int]:
        with self._lock:
            return dict(self._totals)

    def _series(self, what: str, label: str) -> Series:
        metric, seen = FROM_ENGINES[what], self._unexpected[what]
        if not metric.labels:
            return metric, ()
        if label not in metric.expected and label not in seen:
            if len(seen) >= MAX_LABEL_VALUES or not _LABEL_VALUE.fullmatch(label):
                return metric, ("other",)
            seen.add(label)
        return metric, (label,)
