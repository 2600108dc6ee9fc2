"""Which pages go down to the host tier, and when. It moves no bytes and takes no lock.

    pool, coldest first    c c d d d . . . . .     c: already below, so free to evict
                           |- window -|            d: to copy down

A copied page stays in the pool until it is evicted, and only then takes its place in the host
tier's order. The pool evicts tails before their prefixes, and so the host tier does too.
"""

import math
from dataclasses import dataclass

from kvcluster.store.records import LeaseId
from kvcluster.store.store import Store

_WINDOW_PAGES = 2048  # bounds the scan, which holds the shard's lock
_BATCH_BYTES = 256 << 20
_COPY = LeaseId(b"demotion", 0)
_TOUCH = LeaseId(b"demotion", 1)


@dataclass(frozen=True)
class Demotion:
    keys: list[bytes]
    source: list[int]
    destination: list[int]
    is_partial: bool
    """The window has more to copy."""


class Demotions:
    """One at a time: `begin`, copy, `end`."""

    def __init__(self, pool: Store, host: Store) -> None:
        self._pool = pool
        self._host = host
        self.num_lost = 0
        """Pages that the pool evicted with no copy below."""
        self.is_blocked = False
        """The last `begin` found pages to copy, and no room for them."""
        pool.on_eviction = self._evicted

    def begin(self, wanted_bytes: int = 0) -> Demotion | None:
        """Reserves room below for the next victims. None if they are there, or it has none.

        It looks half the pool ahead, or as far as a waiting writer's `wanted_bytes`.
        """
        pool, host = self._pool, self._host
        window = max(pool.allocator.used_bytes - _capacity(pool) // 2, wanted_bytes)
        # Any wider, and its pages would push each other out of the host tier.
        cold = pool.coldest(min(window, _capacity(host) // 2), _WINDOW_PAGES)
        absent = [page for page in cold if page.key not in host and not page.is_spare]
        batch, room = [], _BATCH_BYTES
        for page in absent:
            if room <= 0:
                break
            batch.append(page)
            room -= pool.page_bytes(page.key)
        batch.reverse()  # into chain order
        origins = {page.key: page.origin for page in batch}
        reserved = host.reserve(_COPY, list(origins), origins)
        self.is_blocked = bool(batch) and not reserved
        if not reserved:
            return None
        keys = list(origins)[: len(reserved)]
        return Demotion(
            keys, pool.begin_copy(keys), list(reserved.values()), len(batch) < len(absent)
        )

    def end(self, copied: bool) -> bool:
        """True if the pages are now below. Otherwise their slots there are free again."""
        if self._pool.end_copy() and copied:
            return self._host.commit(_COPY)
        self._host.release(_COPY)
        return False

    def _evicted(self, keys: list[bytes]) -> None:
        self.num_lost += self._host.pin(_TOUCH, keys[::-1], math.inf).count(None)
        self._host.release(_TOUCH)


def _capacity(store: Store) -> int:
    return store.allocator.geometry.total_bytes
