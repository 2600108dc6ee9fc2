"""The open leases of a store: who holds which pages, and until when."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from kvcluster.store.disk.records import Record
from kvcluster.store.records import DISK, POOL, Page
from kvcluster.store.voids import Voids


class LeaseId(NamedTuple):
    """The owner chooses the number, so it can name a lease whose grant it never saw."""

    owner: bytes
    number: int


@dataclass(slots=True)
class Lease:
    kind: Literal["read", "save", "pull", "spill", "offload"]
    pages: list[list[Page]]
    """For each tier, in chain order. Those not yet committed are reserved for the owner."""
    expires_at: float = math.inf
    """Infinite for a writer that has not exited, since it may write at any time."""
    records: Sequence[Record] = ()
    """What a read holds on disk."""
    is_void: bool = False
    """It was invalidated. Its slots stay its own until it ends, but nothing comes of it."""
    num_judged: int = 0
    """How many invalidations had begun when `is_void` was last brought up to date."""
    chain: Sequence[bytes] = ()
    """The keys of a save, for the eviction policy and the disk."""
    num_found: int = 0
    """How many of the first of those were already here."""
    due_at: Mapping[bytes, float] = field(default_factory=dict)
    """For a spill's pages, which keep the priority that they had on the peer."""

    @property
    def num_held(self) -> int:
        """Its pages and records."""
        return sum(map(len, self.pages)) + len(self.records)

    @property
    def tiers(self) -> list[int]:
        """Those that it holds pages of, or the pool if it holds none."""
        held = [tier for tier, pages in enumerate(self.pages) if pages]
        return [*held, DISK] if self.records else held or [POOL]


class Leases:
    """Pins are kept apart, since they may be many and no periodic check needs to see them."""

    def __init__(self, voids: Voids) -> None:
        self.void_pins: list[LeaseId] = []
        """`Pins` takes these out, and ends them."""
        self._voids = voids
        self._brief: dict[LeaseId, Lease] = {}
        self._pins: dict[LeaseId, Lease] = {}
        self._pins_by_tier = Counter[int]()

    def __len__(self) -> int:
        return len(self._brief) + len(self._pins)

    def __iter__(self) -> Iterator[LeaseId]:
        return chain(self._brief, self._pins)

    def __contains__(self, lease_id: LeaseId) -> bool:
        return lease_id in self._brief or lease_id in self._pins

    def add(self, lease_id: LeaseId, lease: Lease) -> None:
        """It holds no void page, or else it is marked as void."""
        lease.num_judged = self._voids.num_begun
        self._brief[lease_id] = lease

    def make_pin(self, lease_id: LeaseId) -> None:
        """From now on only its release ends that read."""
        self._pins[lease_id] = lease = self._brief.pop(lease_id)
        self._pins_by_tier.update(lease.tiers)

    def judged(self, lease_id: LeaseId) -> Lease | None:
        """Returns the lease, with `is_void` up to date."""
        lease, voids = self._brief.get(lease_id) or self._pins.get(lease_id), self._voids
        if lease and not lease.is_void and lease.num_judged < voids.num_begun:
            is_void = any(map(voids.among, lease.pages)) or any(map(voids.of_record, lease.records))
            lease.is_void, lease.num_judged = is_void, voids.num_begun
            if is_void and lease_id in self._pins:
                self.void_pins.append(lease_id)
        return lease

    def pop(self, lease_id: LeaseId) -> Lease | None:
        """As `judged`, and forgets the lease."""
        lease = self.judged(lease_id)
        if lease and not self._brief.pop(lease_id, None):
            self._pins_by_tier.subtract(self._pins.pop(lease_id).tiers)
        return lease

    def by_tier(self) -> Counter[int]:
        brief = Counter(tier for lease in self._brief.values() for tier in lease.tiers)
        return brief + self._pins_by_tier

    def abandoned(self, owner: bytes, held: Collection[int], next_number: int) -> list[LeaseId]:
        """Returns the owner's leases that it has numbered and no longer holds."""
        return [
            each
            for each in self._brief
            if each.owner == owner and each.number < next_number and each.number not in held
        ]

    def overdue(self, now: float) -> list[LeaseId]:
        return [lease_id for lease_id, lease in self._brief.items() if lease.expires_at <= now]

    def shorten(self, owner: bytes, expires_at: float) -> None:
        for lease_id, lease in self._brief.items():
            if lease_id.owner == owner:
                lease.expires_at = min(lease.expires_at, expires_at)
