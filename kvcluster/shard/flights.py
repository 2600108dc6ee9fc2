"""Lets concurrent loads of one prefix share one pull."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class Flights:
    def __init__(self) -> None:
        self._landed = threading.Condition()
        self._keys: set[bytes] = set()

    @contextmanager
    def lead(self, keys: Sequence[bytes], deadline: float) -> Iterator[bool]:
        """True if the block is to pull these keys; False after waiting for another pull of some."""
        with self._landed:
            leads = self._keys.isdisjoint(keys)
            if leads:
                self._keys.update(keys)
            else:
                self._landed.wait_for(
                    lambda: self._keys.isdisjoint(keys), deadline - time.monotonic()
                )
        try:
            yield leads
        finally:
            if leads:
                with self._landed:
                    self._keys.difference_update(keys)
                    self._landed.notify_all()
