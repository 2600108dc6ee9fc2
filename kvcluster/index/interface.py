"""The contract that every index keeps. tests/index/test_contract.py holds each one to it.

An index holds hints: the owning shard decides whether a page exists. Every method answers
within its timeout or raises `UnavailableError`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from kvcluster.errors import UnavailableError
from kvcluster.protocol.records import ShardRecord

INCARNATION_BYTES = 8


class IndexFullError(UnavailableError):
    """The index refused to add anything. It still takes a batch that only removes."""


class TierKind(IntEnum):
    """Where an index entry says that a page is."""

    GPU_POOL = 0
    CPU_POOL = 1
    HOST = 2
    """The host tier under a pool of either kind."""
    DISK = 3

    @property
    def label(self) -> str:
        return ("gpu", "host", "host", "disk")[self]


def disk_of(incarnation: bytes) -> bytes:
    """A shard's disk is a holder of its own, since it is read at another speed than its memory."""
    return incarnation + b"/disk"


class Entry(NamedTuple):
    """One shard's claim to one slice of a block."""

    incarnation: bytes
    slice_tag: bytes
    """Names the layer group and the slice."""
    tier: TierKind

    @property
    def holder(self) -> bytes:
        return disk_of(self.incarnation) if self.tier is TierKind.DISK else self.incarnation


@dataclass(frozen=True, kw_only=True)
class Batch:
    number: int
    """Counts from 1 in each term of an incarnation."""
    tier: TierKind
    added: list[bytes]
    """Storage keys, as is `removed`. No key is in both."""
    removed: list[bytes]


@dataclass(frozen=True)
class Probe:
    epoch: bytes
    entries: list[tuple[Entry, ...]]
    """For each hash asked. Entries of incarnations that the registry lacks are void."""


@dataclass(frozen=True)
class Registry:
    epoch: bytes
    """Changes whenever a shard joins, goes, or changes more than its stats."""
    shards: list[ShardRecord]
    """The live ones."""
    valid_s: float
    """No shard here can lapse sooner than this."""


class Index(Protocol):
    def heartbeat(self, record: ShardRecord, ttl_s: float) -> int | None:
        """Keeps the shard live for `ttl_s`, retiring an earlier incarnation of its name.

        Returns the number of its last applied batch, 0 at the start of a term. Returns None,
        changing nothing, while a later incarnation is live or this one awaits its sweep.
        """

    def publish(self, shard: str, incarnation: bytes, batch: Batch) -> bool:
        """Applies the next batch in full. Repeating the last one does nothing and is True.

        False, changing nothing, for any other number or an incarnation that is not current.
        """

    def withdraw(self, shard: str, incarnation: bytes) -> None:
        """Retires the incarnation, if it is current."""

    def sweep(self) -> bool:
        """Retires lapsed shards and removes some retired entries. True if more may remain."""

    def probe(self, block_hashes: list[bytes]) -> Probe:
        """One round trip, however many hashes."""

    def registry(self) -> Registry: ...
