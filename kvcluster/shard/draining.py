"""Hands a shard's contents to its peers."""

import contextlib
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import numpy as np

from kvcluster.errors import UnavailableError
from kvcluster.index.directory import Directory
from kvcluster.index.spans import Span, by_block
from kvcluster.keys.ranks import split_key
from kvcluster.protocol.commands import Pin
from kvcluster.shard.contents import REST_S, Contents
from kvcluster.shard.gossip import Gossiper
from kvcluster.shard.spiller import Spiller
from kvcluster.store.pins import Pinned
from kvcluster.store.records import Page
from kvcluster.store.spilling import Spills

Step = TypeVar("Step")

_PROBE_KEYS = 1024
_LEASE_POLL_S = 0.05


class Drainer:
    def __init__(
        self,
        contents: Contents,
        directory: Directory,
        gossiper: Gossiper,
        spiller: Spiller,
        patience_s: float,
    ) -> None:
        """`patience_s` is how long it waits for loads and saves that have begun."""
        self._contents = contents
        self._directory = directory
        self._gossiper = gossiper
        self._spiller = spiller
        self._patience_s = patience_s
        self._lock = threading.Lock()

    def drain(self, leaving: Collection[bytes]) -> tuple[int, int]:
        """Returns the bytes that went to peers, and those of which this shard has the only copy."""
        contents = self._contents
        with self._lock:
            pins = self._take_pins()
            deadline = time.monotonic() + self._patience_s
            self._await_leases(deadline)
            self._leave_to_holders(self._gossiper.ask_all(leaving))
            before = self._bytes_only_here()
            unmoved = {name: self._move_pin(name, pin, leaving) for name, pin in pins.items()}
            num_fruitless = 0
            # One fruitless round proves nothing: a peer may have had pages leased during it.
            while contents.is_draining and num_fruitless < 2 and self._bytes_only_here():
                self._await_leases(max(deadline, time.monotonic() + 10 * _LEASE_POLL_S))
                num_fruitless = 0 if self._send_the_rest(leaving) else num_fruitless + 1
            after = self._bytes_only_here()
            for name, keys in unmoved.items():
                with contents:
                    contents.pins.set(name, keys, _seconds_left(pins[name]))
                time.sleep(REST_S)
        return max(before - after, 0), after

    def _take_pins(self) -> dict[bytes, Pinned]:
        """Ends every pin, and returns what each held."""
        contents, pins = self._contents, {}
        with contents:
            names = contents.pins.names()
        for name in names:
            with contents:
                if pinned := contents.pins.get(name):
                    pins[name] = pinned
                contents.pins.set(name, [], 0)
            time.sleep(REST_S)
        return pins

    def _await_leases(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            with self._contents as store:
                if not store.num_leases:
                    return
            time.sleep(_LEASE_POLL_S)

    def _leave_to_holders(self, peers: Collection[bytes]) -> None:
        """A spare copy's twin may have gone, and a twin may think itself spare. So this asks."""
        pages = self._warmest_first()
        for start in range(0, len(pages), _PROBE_KEYS):
            keys = [page.key for page in pages[start : start + _PROBE_KEYS]]
            with self._contents as store:
                store.spills.mark_spare(keys, False)
            by_holder = defaultdict[bytes, list[bytes]](list)
            with contextlib.suppress(UnavailableError):  # then all of it is sent
                for key, holders in self._holders_of(keys).items():
                    if holder := min(holders.intersection(peers), default=None):
                        by_holder[holder].append(key)
            for holder, held in by_holder.items():
                with self._contents as store:
                    spills = store.spills.plan_for(holder, held)
                for spill in spills:
                    self._spiller.send(spill)

    def _holders_of(self, keys: list[bytes]) -> dict[bytes, set[bytes]]:
        ordered = sorted(keys)  # which brings the blocks of a run together
        _, answers = self._directory.probe(list(Span.each_of([split_key(k)[1] for k in ordered])))
        listed = (entries for runs in answers for entries in by_block(runs))
        by_key = {
            key: {e.incarnation for e in entries if e.is_page and key.startswith(e.slice_tag)}
            for key, entries in zip(ordered, listed, strict=True)
        }
        return {key: by_key[key] for key in keys}

    def _move_pin(self, name: bytes, pin: Pinned, leaving: Collection[bytes]) -> list[bytes]:
        """Returns the keys that no peer has pinned."""
        latest, left, ttl_s = self._gossiper.ask_all(leaving), pin.keys, _seconds_left(pin)
        for peer in sorted(latest, key=lambda each: -latest[each].room_bytes):
            with self._contents as store:
                spills = store.spills.plan_for(peer, left, min_priority=ttl_s)
            moved: set[bytes] = set()
            for spill in spills:
                moved.update(self._spiller.send(spill, Pin(name, spill.keys, ttl_s)))
            if not (left := [key for key in left if key not in moved]):
                break
        return left

    def _send_the_rest(self, leaving: Collection[bytes]) -> bool:
        """Runs one round. True if it moved something, so that another may move more."""
        self._gossiper.ask_all(leaving)
        pages = self._warmest_first()
        planned = [e for e in self._stepping(lambda spills: spills.plan_drain(pages)) if e.keys]
        has_moved, refused = False, set[bytes]()
        for spill in planned:
            if self._contents.is_draining and spill.peer not in refused:
                if self._spiller.send(spill):
                    has_moved = True
                else:  # what follows is colder still
                    refused.add(spill.peer)
        return has_moved

    def _bytes_only_here(self) -> int:
        """A leased page counts, since it could not be offered to a peer."""
        slices = self._stepping(Spills.unleased_slices)
        unleased = sum(page.size for _, pages in slices for page in pages if not page.is_spare)
        with self._contents as store:
            return unleased + store.spills.leased_bytes()

    def _warmest_first(self) -> list[Page]:
        """Returns the unleased pages. numpy sorts them, since Python's sort would hold the GIL."""
        pages, tiers, due = list[Page](), array("q"), array("d")
        for tier, some in self._stepping(Spills.unleased_slices):
            pages += some
            tiers.extend([tier] * len(some))
            due.extend([-page.due_at for page in some])
        order = np.argsort(due, kind="stable")
        order = order[np.argsort(np.array(tiers)[order], kind="stable")]
        return [pages[at] for at in order]

    def _stepping(self, begin: Callable[[Spills], Iterator[Step]]) -> Iterator[Step]:
        """Takes each step under the lock, and rests after it."""
        with self._contents as store:
            steps = begin(store.spills)
        while True:
            with self._contents:
                if (step := next(steps, None)) is None:
                    return
            yield step
            time.sleep(REST_S)


def _seconds_left(pin: Pinned) -> float:
    return max(pin.expires_at - time.monotonic(), 0)
