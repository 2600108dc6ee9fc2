"""Carries an invalidation through a shard, a slice at a time, while loads and saves go on."""

import math
import time

from kvcluster.shard.contents import REST_S, Contents
from kvcluster.shard.publisher import Publisher
from kvcluster.store.invalidation import Selector
from kvcluster.store.voids import Invalidation


class Sweeping:
    """Safe from many threads."""

    def __init__(self, contents: Contents, publisher: Publisher) -> None:
        self._contents = contents
        self._publisher = publisher
        self._advanced_at = -math.inf

    @property
    def idle_s(self) -> float:
        """The time since the last slice of an invalidation."""
        return time.monotonic() - self._advanced_at

    def invalidate(self, selector: Selector, token: bytes, hold_s: float) -> int:
        """As `Contents.invalidate`. Returns how many keys went, once their room is free and the
        index has heard, unless the index is down."""
        invalidation = self._contents.invalidate(selector, token, hold_s)
        self._sweep(invalidation)
        self._contents.in_slices(lambda _: self._end_some_pins())
        return invalidation.num_pages

    def finish(self) -> None:
        """Frees what is void or dropped and that no call waits for, as a disk's pages may be."""
        with self._contents as store:
            is_needed = store.sweeper.has_work
        if is_needed:
            self._sweep(None)

    def _sweep(self, awaited: Invalidation | None) -> None:
        while True:
            with self._contents as store:
                store.sweeper.sweep()
                is_done = awaited.is_done if awaited else not store.sweeper.has_work
            self._advanced_at = time.monotonic()
            # Waiting for each slice keeps the index's backlog short, so no save waits behind it.
            self._publisher.sync(wait=True)
            if is_done:
                return
            time.sleep(REST_S)

    def _end_some_pins(self) -> bool:
        self._advanced_at = time.monotonic()
        return self._contents.pins.expire()
