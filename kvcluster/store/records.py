"""What the store remembers about a page and about a lease."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcluster.pool.allocator import Handle


@dataclass(frozen=True)
class Origin:
    """What a page was computed under. The pages of one save share one."""

    namespace: bytes
    weights: str = ""
    lora: bytes | None = None
    salt: bytes | None = None


@dataclass(slots=True, eq=False)
class Page:
    key: bytes
    handle: Handle
    origin: Origin
    pins: int = 0
    committed: bool = False
    transient: bool = True
    """It is not written yet, or another rank stores it. It is here only while leased, and the
    index does not hear of it."""
    due_at: float = -math.inf
    """Pages are evicted in this order."""
    is_spare: bool = False
    """A peer keeps it too, so it goes before any that is not."""
    run: "Run | None" = field(default=None, repr=False)
    """Its place in the order of eviction, while it is unleased."""


Run = list[Page]


class Grant(NamedTuple):
    """A policy's answer to a save."""

    seconds: Sequence[float]
    """For each page of the chain."""
    num_shared: int
    """Its first pages may have other tails, so they keep a later due time that they already had."""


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
    is_save: bool = False
    """An engine writes it, so the policy hears of it."""
    due_at: Mapping[bytes, float] | None = None
    """For pages that come from a peer, and keep their worth."""
