"""Counts a disk's failures, and remembers the latest for `status` and `doctor`."""

import logging
import math
import time

from kvcluster.errors import one_line
from kvcluster.metrics.counters import Counters

logger = logging.getLogger(__name__)

_REMEMBERED_S = 60.0


class Health:
    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self._latest = -math.inf, ""

    @property
    def failure(self) -> str | None:
        """The latest, if it came in the last minute."""
        at, text = self._latest
        return text if time.monotonic() - at < _REMEMBERED_S else None

    def fail(self, counter: str, error: Exception) -> None:
        self.counters.add(counter)
        if self.failure != (text := one_line(error)):
            logger.warning("the disk failed, and memory serves on: %s", text)
        self._latest = time.monotonic(), text
