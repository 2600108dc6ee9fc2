"""Pages that a scheduler wants kept for a time. It takes no lock."""

from collections.abc import Callable, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

from kvcluster.store.leases import LeaseId
from kvcluster.store.records import DISK
from kvcluster.store.tiered_store import TieredStore

_MAX_SHARE = 0.5  # of each tier: the rest must stay free for loads and saves


class Pinned(NamedTuple):
    keys: list[bytes]
    expires_at: float


class Pins:
    """A pin is a lease in each tier, so it ends as leases do: by its time, or an invalidation."""

    def __init__(self, store: TieredStore, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._tiers = [*reversed(range(store.num_tiers)), DISK]
        self._held: dict[tuple[bytes, int], Pinned] = {}

    def set(self, name: bytes, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        """Replaces the pin of that name, and says whether each key is now pinned. A page is
        pinned in the lowest tier of memory that has it and has room for pins, or else on disk."""
        self.expire()
        store, left = self._store, list(dict.fromkeys(keys))
        for tier in self._tiers:
            self._end(name, tier)
            if fitting := self._fitting(tier, list(compress(left, store.has(left, tier)))):
                store.begin_read(_lease_of(name, tier), fitting, ttl_s, tiers=[tier])
                self._held[name, tier] = Pinned(fitting, self._clock() + ttl_s)
                pinned = frozenset(fitting)
                left = [key for key in left if key not in pinned]
        unpinned = frozenset(left)
        return [key not in unpinned for key in keys]

    def extend(self, name: bytes, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        """As `set`, but what the pin of that name holds here stays pinned."""
        held = pinned.keys if (pinned := self.current().get(name)) else []
        return self.set(name, [*held, *keys], ttl_s)[len(held) :]

    def expire(self) -> None:
        for (name, tier), held in list(self._held.items()):
            if held.expires_at <= self._clock() or not self._store.renew(_lease_of(name, tier), 0):
                self._end(name, tier)

    def current(self) -> dict[bytes, Pinned]:
        self.expire()
        pins: dict[bytes, Pinned] = {}
        for (name, _), (keys, expires_at) in self._held.items():
            pins[name] = Pinned([*pins[name].keys, *keys] if name in pins else keys, expires_at)
        return pins

    def num_bytes(self) -> int:
        return sum(self._store.bytes_of(list(self._keys_in(tier))) for tier in self._tiers)

    def _end(self, name: bytes, tier: int) -> None:
        self._store.release(_lease_of(name, tier))
        self._held.pop((name, tier), None)

    def _fitting(self, tier: int, keys: list[bytes]) -> list[bytes]:
        store, taken = self._store, self._keys_in(tier)
        room = store.capacity_of(tier) * _MAX_SHARE - store.bytes_of(list(taken))
        pairs = zip(keys, store.sizes_of(keys), strict=True)
        sizes = accumulate(0 if key in taken else size for key, size in pairs)
        return [key for key, size in zip(keys, sizes, strict=True) if size <= room]

    def _keys_in(self, tier: int) -> frozenset[bytes]:
        pins = (held for (_, its_tier), held in self._held.items() if its_tier == tier)
        return frozenset(key for held in pins for key in held.keys)


def _lease_of(name: bytes, tier: int) -> LeaseId:
    return LeaseId(b"pin" + name, tier)
