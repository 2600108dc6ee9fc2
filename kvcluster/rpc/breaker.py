"""A circuit breaker: while a server is silent, one caller at a time waits for it."""

import threading
import time
from collections.abc import Callable


class Breaker:
    def __init__(self, rest_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._rest_s = rest_s
        self._clock = clock
        self._lock = threading.Lock()
        self._open_until: float | None = None

    def admits(self, timeout_s: float) -> bool:
        """After a rest it admits one trial, and no other for as long as that call may take."""
        if self._open_until is None:
            return True
        with self._lock:
            if self._open_until is not None:
                if self._clock() < self._open_until:
                    return False
                self._open_until = self._clock() + timeout_s
            return True

    def trip(self) -> None:
        with self._lock:
            self._open_until = self._clock() + self._rest_s

    def reset(self) -> None:
        if self._open_until is not None:
            with self._lock:
                self._open_until = None
