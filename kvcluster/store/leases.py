"""The open leases of a store: who holds which pages, and until when."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvcluster.store.disk.records import Record
from kvcluster.store.records import Page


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
    chain: Sequence[bytes] = ()
    """The keys that a save will have stored, for the eviction policy."""
    num_found: int = 0
    """How many of the first of those were already here."""
    due_at: Mapping[bytes, float] = field(default_factory=dict)
    """For a spill's pages, which keep the priority that they had on the peer."""


class Leases(dict[LeaseId, Lease]):
    def abandoned(self, owner: bytes, held: Collection[int], next_number: int) -> list[LeaseId]:
        """Returns the owner's leases that it has numbered and no longer holds."""
        return [
            each
            for each in self
            if each.owner == owner and each.number < next_number and each.number not in held
        ]

    def overdue(self, now: float) -> list[LeaseId]:
        return [lease_id for lease_id, lease in self.items() if lease.expires_at <= now]

    def shorten(self, owner: bytes, expires_at: float) -> None:
        for lease_id, lease in self.items():
            if lease_id.owner == owner:
                lease.expires_at = min(lease.expires_at, expires_at)
