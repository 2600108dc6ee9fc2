"""The contract that every transport keeps. tests/transport/test_contract.py holds each one to it.

The shard that wants pages always reads them, so no shard writes into another's memory. The owner
leases the pages under a ticket, and a transport then reads them range by range.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvcluster.memory.medium import Medium, Slots
from kvcluster.protocol.peer import PeerApi
from kvcluster.protocol.records import ShardRecord


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """One range: equally large pages, from one of the owner's tiers into one of our media."""

    owner: ShardRecord
    peer: PeerApi
    ticket: bytes
    pages: list[int]
    """Their positions among the ticket's wanted pages."""
    keys: list[bytes]
    tier: int
    offsets: list[int]
    """Where they are in the owner's tier."""
    destination: Slots
    deadline: float


MAX_RANGE_PAGES = 4096


class Leased(NamedTuple):
    keys: list[bytes]
    slots: Slots


class Tickets(Protocol):
    """What a transport asks at the owner's end."""

    def open_range(self, ticket: bytes, pages: list[int]) -> Leased:
        """Raises `TransferError` unless the pages are the ticket's, unread, and one range."""

    def close_range(self, ticket: bytes, pages: list[int]) -> bool:
        """True if the lease held until now. It is then renewed, or ended with its last page."""

    def end(self, ticket: bytes) -> None:
        """Ends the lease, whatever is still unread."""


class Transport(Protocol):
    name: str
    """Its label in counters and metrics."""
    range_bytes: int
    """The size of range that it moves best."""
    concurrency: int
    """How many ranges of one read it should move at a time."""

    def joins(self, owner: ShardRecord, peer: PeerApi, tier: int, destination: Medium) -> bool:
        """Says whether it can now read that tier of the owner into that medium of ours.

        For the disk it gives a forecast, since a range is read only from a stage.
        """

    def read(self, transfer: Transfer) -> bool:
        """Fills the destination with bytes that the owner's lease has validated.

        False means that it is busy, and that another transport may read the range. After a
        `TransferError` or `UnavailableError` the destination holds anything, and nothing more is
        written to it. After a `DeviceStuckError` it must never be used again.
        """

    def tidy(self, live: Collection[bytes] | None) -> None:
        """Lets go of what it holds for shards that have gone. None means that the index is down."""

    def close(self) -> None: ...
