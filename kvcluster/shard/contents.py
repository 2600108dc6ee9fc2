"""A shard's store behind its lock."""

import threading
import time
from collections.abc import Callable, Container

from kvcluster.errors import UnavailableError
from kvcluster.protocol.records import Geometry
from kvcluster.shard.backpressure import Outlet
from kvcluster.shard.media import Media
from kvcluster.shard.window import Window
from kvcluster.store.eviction.policy import make_policy
from kvcluster.store.invalidation import Fences, Selector
from kvcluster.store.pins import Pins
from kvcluster.store.records import Event, Reservation
from kvcluster.store.tiered_store import TieredStore, WouldLosePagesError

Reserver = Callable[[TieredStore, Container[int]], Reservation]
"""Calls one of the store's `begin_` methods, with the tiers that are to be protected."""


class Contents:
    """`with contents as store:` holds the lock. Never do I/O inside it."""

    pins: Pins
    window: Window
    page_bytes: Callable[[bytes], int]
    """Of a storage key or a slice tag. These three exist once there is a geometry."""

    def __init__(self, media: Media, eviction: str, fences: Fences | None = None) -> None:
        self.media = media
        self.geometry: Geometry | None = None
        self.is_draining = False
        self.listeners: list[Callable[[list[Event]], object]] = []
        """Each hears the store's events in order, under the lock."""
        self._fences = fences or Fences(time.monotonic)
        self.admits = self._fences.admit
        self._eviction = eviction
        self._store: TieredStore | None = None
        self._lock = threading.RLock()
        self._outlets: dict[int, Outlet] = {}

    def adopt(self, geometry: Geometry) -> None:
        """Lays the tiers out, the first time that it is called."""
        with self._lock:
            if self.geometry is None:
                allocators, self.window = self.media.lay_out(geometry.layout)
                policy = make_policy(self._eviction, time.monotonic)
                self._store = store = TieredStore(allocators, time.monotonic, policy)
                self.pins, self.page_bytes = Pins(store, time.monotonic), store.page_bytes
                self.geometry = geometry

    def add_outlet(self, tier: int, patience_s: float, wake: Callable[[], None]) -> Outlet:
        """From now on a writer waits up to `patience_s` before it loses a page of that tier."""
        outlet = self._outlets[tier] = Outlet(self._lock, patience_s, wake)
        return outlet

    def note_filled(self, first_tier: int = 0) -> None:
        """There may now be pages to offload or to spill, in this tier or a lower one."""
        for tier, outlet in self._outlets.items():
            if tier >= first_tier:
                outlet.wake()

    def reserve(self, begin: Reserver) -> Reservation:
        """Calls `begin`, and again after each wait for an outlet, during which the lock is free."""
        protected, since = set(self._outlets), time.monotonic()
        with self as store:
            while True:
                try:
                    return begin(store, protected)
                except WouldLosePagesError as refusal:
                    if not self._outlets[refusal.tier].wait(refusal.num_bytes, since):
                        protected.remove(refusal.tier)

    def invalidate(self, selector: Selector, token: bytes, hold_s: float) -> int:
        """Drops matching pages, and takes no more for `hold_s` or until `token` comes again."""
        with self._lock:
            self._fences.set(selector, token, hold_s)
            if self._store is None:
                return 0
            with self as store:
                return store.invalidate(selector)

    def __enter__(self) -> TieredStore:
        if self._store is None:
            raise UnavailableError("the shard has no page geometry yet")
        self._lock.acquire()
        return self._store

    def __exit__(self, *_: object) -> None:
        try:
            if self._store and (events := self._store.drain_events()):
                for listener in self.listeners:
                    listener(events)
        finally:
            self._lock.release()
