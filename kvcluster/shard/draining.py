"""Hands a shard's contents to its peers."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from kvcluster.errors import UnavailableError
from kvcluster.index.directory import Directory
from kvcluster.keys.ranks import split_key
from kvcluster.protocol.commands import Pin
from kvcluster.shard.contents import Contents
from kvcluster.shard.pins import Pins
from kvcluster.shard.sharing import Sharing
from kvcluster.store.records import Page
from kvcluster.store.spilling import Report, Spill
from kvcluster.store.store import Store

_PROBE_KEYS = 1024
_BATCH_BYTES = 256 << 20
_LEASE_POLL_S = 0.05


class Drainer:
    def __init__(
        self,
        contents: Contents,
        directory: Directory,
        sharing: Sharing,
        pins: Pins,
        patience_s: float,
    ) -> None:
        """`patience_s` is how long it waits for loads and saves that have begun."""
        self._contents = contents
        self._directory = directory
        self._sharing = sharing
        self._pins = pins
        self._patience_s = patience_s
        self._lock = threading.Lock()

    def drain(self, leaving: Collection[bytes]) -> tuple[int, int]:
        """The bytes that went to peers, and those of which this shard has the only copy."""
        contents = self._contents
        if contents.geometry is None:
            return 0, 0
        with self._lock:
            pins = self._pins.current()
            for pin in pins:
                self._pins.set(Pin(pin.name, [], 0))
            began_at = time.monotonic()
            deadline = began_at + self._patience_s
            self._await_leases(deadline)
            self._leave_to_holders(self._sharing.ask_peers(leaving))
            before = self._only_here()
            unmoved = [self._move_pin(_aged(pin, began_at), leaving) for pin in pins]
            num_fruitless = 0
            # One fruitless round proves nothing: a peer may have had pages leased during it.
            while contents.is_draining and num_fruitless < 2 and self._only_here():
                self._await_leases(max(deadline, time.monotonic() + 10 * _LEASE_POLL_S))
                num_fruitless = 0 if self._give_the_rest(leaving) else num_fruitless + 1
            after = self._only_here()
            for pin, keys in zip(pins, unmoved, strict=True):
                self._pins.set(Pin(pin.name, keys, _aged(pin, began_at).ttl_s))
        return max(before - after, 0), after

    def _await_leases(self, deadline: float) -> None:
        while any(s.num_leases for s in self._contents.stores) and time.monotonic() < deadline:
            time.sleep(_LEASE_POLL_S)

    def _leave_to_holders(self, peers: Mapping[bytes, Report]) -> None:
        """A spare copy's twin may have gone, and a twin may think itself spare. So ask."""
        with self._contents:
            pages = self._pages()
            for store in self._contents.stores:
                store.mark_spare(list(pages), False)
        keys, by_holder = list(pages), defaultdict[bytes, list[Page]](list)
        with contextlib.suppress(UnavailableError):  # then all of it is sent
            for start in range(0, len(keys), _PROBE_KEYS):
                some = keys[start : start + _PROBE_KEYS]
                _, listed = self._directory.probe([split_key(key)[1] for key in some])
                for key, entries in zip(some, listed, strict=True):
                    holders = (e.incarnation for e in entries if key.startswith(e.slice_tag))
                    if holder := next((each for each in holders if each in peers), None):
                        by_holder[holder].append(pages[key])
        for holder, held in by_holder.items():
            for spill in self._batches(holder, held):
                self._sharing.give(spill)

    def _move_pin(self, pin: Pin, leaving: Collection[bytes]) -> list[bytes]:
        """The keys that no peer has pinned."""
        reports, left = self._sharing.ask_peers(leaving), pin.keys
        for peer in sorted(reports, key=lambda each: -reports[each].room_bytes):
            with self._contents:
                pages = self._pages()
            moved: set[bytes] = set()
            for spill in self._batches(peer, [pages[k] for k in left if k in pages], pin.ttl_s):
                moved.update(self._sharing.give(spill, Pin(pin.name, spill.keys, pin.ttl_s)))
            if not (left := [key for key in left if key not in moved]):
                break
        return left

    def _give_the_rest(self, leaving: Collection[bytes]) -> bool:
        """One round. True if it moved something, so that another may move more."""
        has_moved = False
        for spills in self._contents.spills:
            self._sharing.ask_peers(leaving)
            with self._contents:
                planned = spills.plan_drain()
            refused: set[bytes] = set()
            for spill in planned:
                if self._contents.is_draining and spill.peer not in refused:
                    if self._sharing.give(spill):
                        has_moved = True
                    else:  # what follows is colder still
                        refused.add(spill.peer)
        return has_moved

    def _batches(
        self, peer: bytes, pages: list[Page], min_worth_s: float | None = None
    ) -> Iterator[Spill]:
        largest = max((self._contents.page_bytes(page.key) for page in pages), default=1)
        step = max(_BATCH_BYTES // largest, 1)
        for start in range(0, len(pages), step):
            batch, now = pages[start : start + step], time.monotonic()
            worths = [page.due_at - now for page in batch]
            yield Spill(
                peer=peer,
                keys=[page.key for page in batch],
                origins=[page.origin for page in batch],
                worths=worths if min_worth_s is None else [max(w, min_worth_s) for w in worths],
            )

    def _pages(self) -> dict[bytes, Page]:
        """The unleased ones, warmest first."""
        pages: dict[bytes, Page] = {}
        for store in self._contents.stores:
            for page in reversed(_unleased(store)):
                pages.setdefault(page.key, page)
        return pages

    def _only_here(self) -> int:
        """In bytes. A leased page counts, since it could not be offered."""
        size = self._contents.page_bytes
        with self._contents:
            leased = sum(
                store.allocator.used_bytes - sum(size(page.key) for page in _unleased(store))
                for store in self._contents.stores
            )
            return leased + sum(size(k) for k, page in self._pages().items() if not page.is_spare)


def _aged(pin: Pin, since: float) -> Pin:
    return Pin(pin.name, pin.keys, max(pin.ttl_s - (time.monotonic() - since), 0))


def _unleased(store: Store) -> list[Page]:
    """Coldest first."""
    return store.coldest(store.allocator.used_bytes, len(store))
