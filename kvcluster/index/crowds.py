"""Remembers runs that very many shards hold, such as those of a common system prompt.

Reading one for every request would cost the index the fleet's size times its request rate. A copy
is kept for longer the larger it is, so each reader takes a bounded number of entries a second.
"""

import random
from dataclasses import dataclass

from kvcluster.index.listing import Listing, Writers

MIN_ENTRIES = 128
_ENTRIES_PER_S = 128
_MAX_KEPT_ENTRIES = 1 << 16
_NUM_CHECKED = 4


@dataclass
class Crowd:
    values: dict[bytes, bytes]
    expires_at: float
    checked: list[bytes]
    """A few fields that are read each time. An invalidation removes them all, and so shows."""
    _listed: tuple[object, Listing] | None = None

    def listing(self, writers: Writers) -> Listing:
        listed = self._listed
        if listed is None or listed[0] is not writers:
            listed = self._listed = writers, Listing(self.values, writers)
        return listed[1]


class Crowds:
    """Safe from many threads."""

    def __init__(self) -> None:
        self._kept: dict[bytes, Crowd] = {}

    def among(self, runs: list[bytes], now: float) -> dict[int, Crowd]:
        """Returns, by position, those that need not be read again."""
        found = enumerate(map(self._kept.get, runs)) if self._kept else ()
        return {at: crowd for at, crowd in found if crowd and now < crowd.expires_at}

    def keep(self, run: bytes, values: dict[bytes, bytes], now: float) -> None:
        kept = {key: each for key, each in self._kept.items() if now < each.expires_at}
        if sum(len(each.values) for each in kept.values()) < _MAX_KEPT_ENTRIES:
            checked = random.sample(list(values), _NUM_CHECKED)
            kept[run] = Crowd(values, now + len(values) / _ENTRIES_PER_S, checked)
        self._kept = kept

    def drop(self, run: bytes) -> None:
        self._kept = {key: each for key, each in self._kept.items() if key != run}
