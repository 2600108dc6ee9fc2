"""Lets a writer wait briefly for a tier's next victims to be copied elsewhere."""

import threading
import time
from collections.abc import Callable


class Outlet:
    """Where a tier's pages go before they are evicted: to the next tier, or to a peer.

    A background thread copies them in rounds. Call every method under the shard's lock.
    """

    def __init__(self, lock: threading.RLock, patience_s: float, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.wanted_bytes = 0
        """What the writers that are waiting lack."""
        self._round_ended = threading.Condition(lock)
        self._patience_s = patience_s
        self._busy_since: float | None = None
        self._num_rounds = self._num_fruitless = 0

    def wait(self, num_bytes: int, since: float) -> bool:
        """Waits for one round, without the lock. False if waiting longer is of no use, because
        the writer that began at `since` has waited enough, or nothing could be copied."""
        # A stuck copy delays only those that came early.
        deadline = min(since, self._busy_since or since) + self._patience_s
        rounds, fruitless = self._num_rounds, self._num_fruitless
        self.wanted_bytes += num_bytes
        self.wake()
        self._round_ended.wait_for(lambda: self._num_rounds > rounds, deadline - time.monotonic())
        if self._num_rounds == rounds:
            self.wanted_bytes -= num_bytes
        return self._num_fruitless == fruitless and time.monotonic() < deadline

    def begin_round(self) -> None:
        self._busy_since = time.monotonic()

    def end_round(self, *, is_fruitless: bool) -> None:
        self._busy_since, self.wanted_bytes = None, 0
        self._num_rounds += 1
        self._num_fruitless += is_fruitless
        self._round_ended.notify_all()
