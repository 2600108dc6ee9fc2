"""Pages that a scheduler wants kept for a time."""

import time
from dataclasses import dataclass
from itertools import accumulate

from kvcluster.protocol.commands import Pin
from kvcluster.shard.contents import Contents
from kvcluster.store.records import LeaseId
from kvcluster.store.store import Store

_MAX_SHARE = 0.5  # of each tier: the rest must stay free for loads and saves


@dataclass(frozen=True)
class _Held:
    keys: list[bytes]
    expires_at: float


class Pins:
    """A pin is a lease in each tier, so it ends as leases do: by its time, or an invalidation."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._held: dict[tuple[bytes, Store], _Held] = {}

    def set(self, pin: Pin) -> list[bool]:
        """Whether each key is now pinned. Those in the host tier are pinned there."""
        wanted, pinned = dict.fromkeys(pin.keys), set[bytes]()
        with self._contents:
            self.expire()
            for store in reversed(self._contents.stores):
                self._held.pop((pin.name, store), None)
                keys = self._fitting(store, [k for k in wanted if k in store and k not in pinned])
                store.pin(_lease_of(pin.name), keys, pin.ttl_s)
                if keys:
                    self._held[pin.name, store] = _Held(keys, time.monotonic() + pin.ttl_s)
                    pinned.update(keys)
        return [key in pinned for key in pin.keys]

    def extend(self, pin: Pin) -> list[bool]:
        """`set`, but what the pin of that name holds here stays held."""
        with self._contents:
            held = [key for each in self.current() if each.name == pin.name for key in each.keys]
            return self.set(Pin(pin.name, [*held, *pin.keys], pin.ttl_s))[len(held) :]

    def expire(self) -> None:
        with self._contents:
            for (name, store), held in list(self._held.items()):
                if held.expires_at <= time.monotonic() or not store.renew(_lease_of(name), 0):
                    store.release(_lease_of(name))
                    del self._held[name, store]

    def current(self) -> list[Pin]:
        """Each with the time that it has left."""
        pins: dict[bytes, Pin] = {}
        with self._contents:
            self.expire()
            for (name, _), held in self._held.items():
                keys = [*pins[name].keys, *held.keys] if name in pins else held.keys
                pins[name] = Pin(name, keys, held.expires_at - time.monotonic())
        return list(pins.values())

    def num_bytes(self) -> int:
        with self._contents:
            return sum(sum(map(s.page_bytes, self._keys_in(s))) for s in self._contents.stores)

    def _fitting(self, store: Store, keys: list[bytes]) -> list[bytes]:
        taken = self._keys_in(store)
        room = store.allocator.geometry.total_bytes * _MAX_SHARE - sum(map(store.page_bytes, taken))
        sizes = accumulate(0 if key in taken else store.page_bytes(key) for key in keys)
        return [key for key, size in zip(keys, sizes, strict=True) if size <= room]

    def _keys_in(self, store: Store) -> frozenset[bytes]:
        return frozenset(k for (_, s), held in self._held.items() if s is store for k in held.keys)


def _lease_of(name: bytes) -> LeaseId:
    return LeaseId(b"pin" + name, 0)
