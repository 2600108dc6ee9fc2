"""What the store remembers about a page, and what it tells its callers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvcluster.pool.allocator import Handle
from kvcluster.store.profiles import Profile

POOL = 0
"""The number of the first tier. The host tier, if there is one, is 1."""
DISK = 64
"""The number of the disk tier, which is under all tiers of memory."""
Tenant = bytes | None
"""The digest of a salt. Requests with no salt are one tenant."""


@dataclass(frozen=True)
class Origin:
    """What a page was computed under. The pages of one save share one."""

    namespace: bytes
    weights: str = ""
    lora: bytes | None = None
    salt: Tenant = None
    profile: Profile | None = None
    """It gives the pages' sizes, and a shard adds it. A store whose allocators were made with
    their bands needs none: there, a key's layer group is its band."""


@dataclass(slots=True, eq=False)
class Page:
    key: bytes
    handle: Handle
    origin: Origin
    size: int
    num_leases: int = 0
    committed: bool = False
    due_at: float = -math.inf
    """Pages are evicted in this order."""
    is_spare: bool = False
    """A peer keeps it too, so it is evicted before any page that is not spare."""
    run: "Run | None" = field(default=None, repr=False)
    """Its place in the order of eviction, while it is unleased."""
    segment: "Segment | None" = field(default=None, repr=False)
    """Its place in its tier's table, from its commit until it is evicted or swept."""


@dataclass(slots=True, eq=False)
class Segment:
    """Pages that were committed one after the other."""

    pages: list[Page]
    num_gone: int = 0
    """How many of those have left the table since."""


class Run(list[Page]):
    """Pages that are next to each other in the order of eviction, the first to go last."""

    __slots__ = ("place",)
    place: tuple[float, int]


class Rating(NamedTuple):
    """A policy's answer to a save."""

    penalties_s: Sequence[float]
    """How much older than it is each page of the chain counts as."""
    num_shared: int
    """Its first pages may have other tails, so they keep a later due time that they already had."""


class Location(NamedTuple):
    tier: int
    offset: int
    """The page's first byte in that tier's medium."""


@dataclass(frozen=True)
class Range:
    """Pages of one slice that lie in one medium, which an engine copies in one go."""

    tier: int
    slice_number: int
    """Among the rank's own slices."""
    blocks: list[int]
    """Ascending."""
    offsets: list[int]


@dataclass(frozen=True)
class Reservation:
    """The room that a write was given."""

    locations: Mapping[int, Location] = field(default_factory=dict)
    """Where to write, by position in the keys asked for. If it is empty, no lease is open."""
    num_pages: int = 0
    """How many of the first keys the store will hold once the write is committed."""
    sizes: Sequence[int] = ()
    """Of the pages at `locations`, in their order."""


class Stored(NamedTuple):
    """These pages became readable in a tier."""

    tier: int
    keys: list[bytes]


Cause = Literal["evicted", "spare", "invalidated", "damaged"]
"""`spare` pages were evicted while a peer had them, and `damaged` ones did not read from disk."""


class Removed(NamedTuple):
    """These pages left a tier."""

    tier: int
    keys: list[bytes]
    cause: Cause


Event = Stored | Removed


@dataclass(frozen=True, kw_only=True)
class TierUse:
    capacity_bytes: int = 0
    used_bytes: int = 0
    spare_bytes: int = 0
    num_pages: int = 0
    num_leases: int = 0
    num_evictions: int = 0
    num_lost: int = 0
    """Evicted pages of which neither the next tier nor a peer had a copy."""
    bytes_by_band: dict[str, int] = field(default_factory=dict)
    """By the name of the layer group, over all layouts."""
    bytes_by_model: dict[str, int] = field(default_factory=dict)
