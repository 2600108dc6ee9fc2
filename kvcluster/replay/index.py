"""Stands in for the index: which tiers of which workers have each page."""

from collections.abc import Iterable, Iterator, Sequence

from kvcluster.replay.setup import TIERS
from kvcluster.store.records import DISK, Event


class Index:
    """A page's listing is an integer with a bit for each tier of each worker.

    A holder is a worker's memory or its disk, and is named by the worker's number with a suffix
    for the disk.
    """

    def __init__(self, num_workers: int) -> None:
        self._workers = range(num_workers)
        self._first_bits = {tier: at * num_workers for at, tier in enumerate(TIERS)}
        self._listings: dict[bytes, int] = {}
        self._masks = {holder_of(each): self.memory_of(each) for each in self._workers}
        self._masks |= {holder_of(each, DISK): self.bit(each, DISK) for each in self._workers}

    def bit(self, worker: int, tier: int) -> int:
        return 1 << self._first_bits[tier] + worker

    def memory_of(self, worker: int) -> int:
        return sum(self.bit(worker, tier) for tier in TIERS if tier != DISK)

    def is_on_a_disk(self, listing: int) -> bool:
        return listing >= self.bit(0, DISK)

    def holders(self, listing: int) -> Iterator[bytes]:
        return (holder for holder, mask in self._masks.items() if listing & mask)

    def prefix(self, keys: Sequence[bytes]) -> list[int]:
        """Returns the listings of the leading pages that some tier has."""
        listings = []
        for key in keys:
            if not (listing := self._listings.get(key, 0)):
                break
            listings.append(listing)
        return listings

    def publish(self, worker: int, events: Iterable[Event]) -> None:
        for event in events:
            bit = self.bit(worker, event.tier)
            for key in event.keys:
                if listing := self._listings.pop(key, 0) ^ bit:
                    self._listings[key] = listing


def holder_of(worker: int, tier: int | None = None) -> bytes:
    return b"%d/disk" % worker if tier == DISK else b"%d" % worker


def worker_of(holder: bytes) -> int:
    return int(holder.partition(b"/")[0])


def is_disk(holder: bytes) -> bool:
    return holder.endswith(b"/disk")
