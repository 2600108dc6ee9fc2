"""What the store remembers about a page and about a lease."""

from dataclasses import dataclass
from typing import NamedTuple

from kvcluster.pool.allocator import Handle


@dataclass(frozen=True)
class Origin:
    """What a page was computed under. The pages of one save share one."""

    namespace: bytes
    weights: str = ""
    lora: bytes | None = None
    salt: bytes | None = None


@dataclass(slots=True)
class Page:
    key: bytes
    handle: Handle
    origin: Origin
    pins: int = 0
    committed: bool = False
    transient: bool = False
    """Another rank stores it. It is here only while leased, and the index never hears of it."""


class LeaseId(NamedTuple):
    """The owner chooses the number, so it can name a lease whose grant it never saw."""

    owner: bytes
    number: int


@dataclass(slots=True)
class Lease:
    pages: list[Page]
    """In chain order. The committed ones are pinned; the others are reserved for the owner."""
    expires_at: float
    """Infinite for a writer that has not exited, since it may write at any time."""
    is_void: bool = False
    """It was invalidated. Its slots stay its own until it ends, but nothing comes of it."""
