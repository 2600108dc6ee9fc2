"""What engines and other shards may ask of a shard."""

from dataclasses import dataclass
from typing import Protocol

from kvcluster.index.records import Geometry, RankRecord
from kvcluster.keys.ranks import Slice
from kvcluster.store.records import Origin
from kvcluster.transfer.nccl_links import LinkPeer


@dataclass(frozen=True, kw_only=True)
class Attachment:
    rank: RankRecord
    geometry: Geometry
    slices: tuple[Slice, ...]


@dataclass(frozen=True)
class Chain:
    """A request's first blocks."""

    block_hashes: list[bytes]
    origin: Origin


@dataclass(frozen=True)
class Held:
    offsets: list[int]
    """Of the pages of the hit: block by block, and within a block slice by slice."""
    pulled_bytes: dict[str, int]
    """By transport."""
    failure: str | None = None
    """Why the hit may be shorter than the cluster's contents allow."""


@dataclass(frozen=True)
class Reserved:
    offsets: dict[int, int]
    """By position in the chain's pages, for those to write."""
    num_pages: int
    """How many of the chain's first pages the shard will then hold."""


class EngineApi(Protocol):
    """Served on the shard's local socket.

    `session` comes with the engine's mapping of the pool and starts with the incarnation, so
    after a restart every call raises `UnavailableError`. The engine numbers its leases.
    """

    def attach(self, session: bytes, attachment: Attachment) -> None: ...

    def detach(self, session: bytes) -> None:
        """Takes the rank out of the registry. Its leases last until it unmaps the pool."""

    def beat(self, session: bytes, held: list[int], next_lease: int) -> None:
        """Keeps the rank registered, and frees its leases below `next_lease` not in `held`."""

    def hold(self, session: bytes, lease: int, chain: Chain) -> Held:
        """Leases the longest hit, pulling what other shards have of it."""

    def reserve(self, session: bytes, lease: int, chain: Chain) -> Reserved: ...

    def commit(self, session: bytes, lease: int) -> bool: ...

    def release(self, session: bytes, lease: int) -> bool:
        """True if the lease held until now, and so what was read under it is right."""


@dataclass(frozen=True)
class Offer:
    ticket: bytes
    """Good for one transfer. Empty if nothing is offered."""
    offsets: list[int]
    """Of the first wanted pages, up to one that the owner lacks."""


class PeerApi(LinkPeer, Protocol):
    """Served through Ray, which authenticates the caller."""

    def offer(self, incarnation: bytes, keys: list[bytes], wanted: list[int]) -> Offer:
        """Leases pages for a pull. `wanted` are positions in `keys`, the whole chain so far."""

    def settle(self, ticket: bytes) -> bool:
        """Ends an offer's lease. True if it held until now."""
