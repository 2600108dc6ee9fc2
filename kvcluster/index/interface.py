"""The contracts that every index keeps. tests/index/test_contract.py holds each one to them.

`Membership` says which shards are live, and `Blocks` has hints of what they hold: the owning shard
decides whether a page exists. Every method answers within its timeout or raises `UnavailableError`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from kvcluster.errors import UnavailableError
from kvcluster.protocol.records import ShardRecord, ShardStats

INCARNATION_BYTES = 8


class IndexFullError(UnavailableError):
    """The index refused to add anything. It still takes a write that only removes."""


class TierKind(IntEnum):
    """Where an index entry says that a block is."""

    GPU_POOL = 0
    CPU_POOL = 1
    HOST = 2
    """The host tier under a pool of either kind."""
    DISK = 3
    ENGINE = 4
    """An engine's own prefix cache. It has no page that anybody could load."""

    @property
    def label(self) -> str:
        return ("gpu", "host", "host", "disk", "engine")[self]


def disk_of(incarnation: bytes) -> bytes:
    """A shard's disk is a holder of its own, since it is read at another speed than its memory."""
    return incarnation + b"/disk"


class Entry(NamedTuple):
    """One shard's claim to one slice of some blocks."""

    incarnation: bytes
    slice_tag: bytes
    """Names the layer group and the slice."""
    tier: TierKind

    @property
    def is_page(self) -> bool:
        return self.tier is not TierKind.ENGINE

    @property
    def holder(self) -> bytes:
        return disk_of(self.incarnation) if self.tier is TierKind.DISK else self.incarnation


@dataclass(frozen=True)
class Changes:
    epoch: bytes
    """Changes whenever a shard joins, goes, or changes more than its stats."""
    is_whole: bool
    """The index no longer knows the epoch that was given, so `shards` are all that are live."""
    shards: list[ShardRecord]
    """Those that have joined or changed, without their stats."""
    gone: list[str]
    valid_s: float
    """No live shard can lapse sooner than this."""


class Membership(Protocol):
    def join(self, record: ShardRecord, ttl_s: float) -> bool:
        """Makes the shard live for `ttl_s`, in place of any earlier life or term of its name.

        False, changing nothing, while a later incarnation is live.
        """

    def heartbeat(self, record: ShardRecord, ttl_s: float) -> bool:
        """Keeps it live, as this record describes it. False unless it has been since it joined."""

    def withdraw(self, shard: str, incarnation: bytes) -> None:
        """Does nothing unless that incarnation is the live one."""

    def changes(self, epoch: bytes) -> Changes:
        """Its cost follows what has changed since that epoch, and not the number of shards."""

    def stats(self, shards: list[str]) -> list[ShardStats | None]: ...


class Write(NamedTuple):
    """`entries.py` describes the three."""

    key: bytes
    field: bytes
    value: bytes | None
    """None removes the field."""


class Probe(NamedTuple):
    epoch: bytes
    """The membership's, which comes along so that a lookup needs no round trip for it."""
    values: list[dict[bytes, bytes]]
    """By field, for each key asked."""


class Scanned(NamedTuple):
    cursor: bytes
    """Empty at the end."""
    fields: dict[bytes, list[bytes]]
    """By key."""


class Blocks(Protocol):
    def read(self, keys: list[bytes], only: dict[int, list[bytes]]) -> Probe:
        """One round trip, however many keys. `only` has the fields wanted of some, by position."""

    def write(self, writer: bytes, writes: list[Write]) -> bool:
        """False if some of this writer's earlier writes may have been lost, or applied late.

        After an error, any of the writes may have been applied. Repeating one does no harm.
        """

    def is_intact(self, writer: bytes) -> bool:
        """As `write` answers, but for all that the writer has written, wherever it went."""

    def scan(self, cursor: bytes) -> Scanned:
        """Returns some more of the keys. An empty cursor begins a pass over all of them."""

    def remove(self, fields: dict[bytes, list[bytes]]) -> None:
        """Removes other writers' fields, by key."""
