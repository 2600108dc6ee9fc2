"""What engines and other shards may ask of a shard."""

from dataclasses import dataclass, field
from typing import Protocol

from kvcluster.protocol.commands import Pin
from kvcluster.protocol.records import Geometry, RankRecord, ShardRecord
from kvcluster.store.invalidation import Selector
from kvcluster.store.records import Origin
from kvcluster.store.spilling import Spill
from kvcluster.transport.nccl.links import LinkPeer


@dataclass(frozen=True, kw_only=True)
class Attachment:
    rank: RankRecord
    geometry: Geometry
    replicas: tuple[tuple[int, int], ...]
    """For each of the rank's slices, as in `Part.replica`."""


@dataclass(frozen=True)
class Chain:
    """A request's first blocks."""

    block_hashes: list[bytes]
    origin: Origin
    began_at: float
    """When the load or save began, on the monotonic clock that the machine's processes share."""
    is_agreed: bool = False
    """A load of all these blocks was promised, so it pulls them even if computing is sooner."""


@dataclass(frozen=True, kw_only=True)
class Held:
    num_blocks: int = 0
    offsets: list[list[int]] = field(default_factory=list)
    """For each of the rank's slices, those of the pages that it needs."""
    shared_blocks: int = 0
    """How far earlier prompts went along with this one, even if no state was kept there."""
    declined_blocks: int = 0
    """How many more other shards have, but computing is sooner than pulling."""
    pulled_bytes: dict[str, int] = field(default_factory=dict)
    """By transport, or as `host` for those from this shard's host tier."""
    failure: str | None = None
    """Why the hit may be shorter than the cluster's contents allow."""


@dataclass(frozen=True)
class Reserved:
    offsets: dict[int, int]
    """By position in the pages asked for, for those to write."""
    num_pages: int
    """How many of the first pages asked for the shard will then hold."""


class EngineApi(Protocol):
    """Served on the shard's local socket.

    `session` comes with the engine's mapping of the pool and starts with the incarnation, so
    after a restart every call raises `UnavailableError`. The engine numbers its leases.
    """

    def index_url(self) -> str | None:
        """None if it has a secret in it."""

    def confirm(self, rank: RankRecord, block_hashes: list[bytes]) -> int:
        """In blocks, the longest hit that its owners have now. It needs no session, and moves
        and holds nothing."""

    def attach(self, session: bytes, attachment: Attachment) -> None: ...

    def detach(self, session: bytes) -> None:
        """Takes the rank out of the registry. Its leases last until it unmaps the pool."""

    def beat(self, session: bytes, held: list[int], next_lease: int) -> None:
        """Keeps the rank registered, and frees its leases below `next_lease` not in `held`."""

    def count(self, session: bytes, totals: dict[str, int]) -> None:
        """What the rank has counted during this session, for the shard's metrics."""

    def prefills_at(self, session: bytes, tokens_per_s: float) -> None: ...

    def hold(self, session: bytes, lease: int, chain: Chain) -> Held:
        """Leases the longest hit, pulling what other shards have of it."""

    def reserve(
        self, session: bytes, lease: int, chain: Chain, pages: list[tuple[int, int]]
    ) -> Reserved:
        """`pages` are (block, number among the rank's slices), ascending."""

    def commit(self, session: bytes, lease: int) -> bool: ...

    def renew(self, session: bytes, lease: int) -> bool:
        """`release`'s answer, but the lease goes on, with its full time again."""

    def release(self, session: bytes, lease: int) -> bool:
        """True if the lease held until now, and so what was read under it is right."""


@dataclass(frozen=True)
class Offer:
    ticket: bytes
    """Good for one transfer. Empty if nothing is offered."""
    offsets: list[int | None]
    """For each wanted page. The ticket is for those that the owner has, in order."""
    tcp_only: bool = False
    """Some are in the owner's host tier, which no mapping and no NCCL link reaches."""


@dataclass(frozen=True)
class Taken:
    has: list[bool]
    """For each page of a spill, whether the taker now has it, or with a pin, has pinned it."""
    report: bytes
    """Newer than the giver's last, which may still offer the room that this spill took."""


class PeerApi(LinkPeer, Protocol):
    """Served through Ray, which authenticates the caller."""

    def offer(
        self, incarnation: bytes, keys: list[bytes], wanted: list[int], is_use: bool = True
    ) -> Offer:
        """Leases pages for a pull. `wanted` are positions in `keys`, the whole chain so far.

        Without `is_use` the pages stay as cold as they were.
        """

    def confirm(self, incarnation: bytes, keys: list[bytes]) -> list[bool]:
        """Whether it has each page now, in either tier. It leases none."""

    def settle(self, ticket: bytes) -> bool:
        """Ends an offer's lease. True if it held until now."""

    def stored(self, incarnation: bytes, keys: list[bytes]) -> None:
        """The caller has pulled these and keeps them, so they may be spare here."""

    def report(self) -> bytes:
        """Its room and its news, as `Sharing.report` encodes them."""

    def take(self, giver: ShardRecord, spill: Spill, pin: Pin | None) -> Taken:
        """Pulls as much of it as is worth more than what it would evict."""

    def decide(self, worker: str, num_ranks: int, prompt: bytes, pulls: bool) -> bool:
        """Whether the worker's ranks pull this prompt. The first to ask settles it."""


class ControlApi(Protocol):
    """Served by the supervisor: through Ray, and on a local socket."""

    def invalidate(self, selector: Selector) -> int:
        """Returns, with the number of pages dropped, once no shard can serve a matching page."""
