"""One exchange with another shard. A failure is an outcome, and is counted."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from kvcluster.config.schema import Timeouts
from kvcluster.errors import (
    DeviceStuckError,
    KVClusterError,
    TransferError,
    UnavailableError,
    one_line,
)
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.engine import Chain, PeerApi
from kvcluster.protocol.records import ShardRecord
from kvcluster.rpc.breaker import Breaker
from kvcluster.shard.contents import Contents
from kvcluster.shard.flights import Flights
from kvcluster.shard.link_speeds import Gauges
from kvcluster.shard.transports import Move, Transports
from kvcluster.store.records import LeaseId, Origin
from kvcluster.store.spilling import Spill

logger = logging.getLogger(__name__)

PeerFinder = Callable[[ShardRecord, float], PeerApi]
"""A shard's `PeerApi`, whose calls end by the given deadline."""
Items = TypeVar("Items", bound=Sized)

_SHUN_S = 2.0
_MAX_NOTICES = 256
_MUCH_SLOWER = 10


@dataclass(frozen=True, kw_only=True)
class Pull:
    chain: Chain
    keys: list[bytes]
    """The chain's pages up to the last wanted one."""
    wanted: list[int]
    """Positions in `keys`."""
    transient: set[bytes]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    has: Sequence[bool] = ()
    pulled_bytes: Mapping[str, int] = field(default_factory=dict)
    failure: str | None = None
    may_retry: bool = False


class Puller:
    def __init__(
        self,
        incarnation: bytes,
        contents: Contents,
        find_peer: PeerFinder,
        transports: Transports,
        timeouts: Timeouts,
        counters: Counters,
        gauges: Gauges,
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._find_peer = find_peer
        self._transports = transports
        self._timeouts = timeouts
        self._counters = counters
        self._gauges = gauges
        self._notices = ThreadPoolExecutor(2, "kvcluster-stored")
        self._room_for_notices = threading.Semaphore(_MAX_NOTICES)
        self._lease_numbers = itertools.count()
        self._flights = Flights()
        self._breakers: dict[str, tuple[bytes, Breaker]] = {}

    def choose(
        self, shards: Mapping[bytes, ShardRecord], claims: Mapping[bytes, Items]
    ) -> tuple[ShardRecord, Items]:
        """Among those whose link is about the fastest: one on this node if there is one, and then
        the one that claims the most. Each puller has its own order for ties, which spreads the
        pulls of a popular prefix and keeps its links few."""
        speeds = {each: self._gauges.link(shards[each]).value for each in claims}
        fast = (each for each in claims if speeds[each] * _MUCH_SLOWER > max(speeds.values()))

        def merit(owner: bytes) -> tuple[bool, int, int]:
            tie_break = xxh3_64_intdigest(self._incarnation + owner)
            return self._transports.is_near(shards[owner]), len(claims[owner]), tie_break

        best = max(fast, key=merit)
        return shards[best], claims[best]

    def confirm(self, owner: ShardRecord, keys: list[bytes], deadline: float) -> Outcome:
        return self._attempt(
            owner,
            lambda: Outcome(has=self._prompt(owner, deadline).confirm(owner.incarnation, keys)),
        )

    def pull(
        self, owner: ShardRecord, pull: Pull, deadline: float, landed: contextlib.ExitStack
    ) -> Outcome:
        """What arrives stays leased until `landed` closes."""
        keys = [pull.keys[position] for position in pull.wanted]
        with self._flights.lead(keys, deadline) as leads:
            with self._contents as store:
                overtaken = keys[0] in store
            if overtaken or not leads:  # another load's pull may have brought them
                return Outcome(may_retry=True)
            return self._attempt(owner, lambda: self._transfer(owner, pull, deadline, landed))

    def take(self, giver: ShardRecord, spill: Spill) -> int:
        """Fetches what this shard lacks of a spill into its lowest tier. Returns the bytes."""
        began_at = time.monotonic()
        with self._contents:
            for store in self._contents.stores:  # what it has gains the worth, and is not spare
                here = _part_of(spill, store.__contains__)
                origins = dict(zip(here.keys, here.origins, strict=True))
                if origins:
                    store.reserve(self._new_lease(), here.keys, origins, worths=here.worths)
            spill = _part_of(spill, lambda key: all(key not in s for s in self._contents.stores))
        if not spill.keys:
            return 0
        outcome = self._attempt(giver, lambda: self._fetch(giver, spill, began_at, keeps=True))
        return sum(outcome.pulled_bytes.values())

    def probe(self, owner: ShardRecord, keys: list[bytes]) -> None:
        """Times the link on these pages, and discards them."""
        spill = Spill(
            peer=self._incarnation,
            keys=keys,
            origins=[Origin(b"")] * len(keys),
            worths=[math.inf] * len(keys),
        )
        self._attempt(owner, lambda: self._fetch(owner, spill, time.monotonic(), keeps=False))
        self._counters.add("link_probes")

    def close(self) -> None:
        self._notices.shutdown(wait=False, cancel_futures=True)

    def _attempt(self, owner: ShardRecord, exchange: Callable[[], Outcome]) -> Outcome:
        breaker = self._breaker(owner)
        if not breaker.admits(self._timeouts.call_s):
            return Outcome(failure="peer")
        try:
            outcome = exchange()
        except Exception as error:
            reason = error.reason if isinstance(error, TransferError) else "peer"
            self._counters.add(f"failed_pulls.{reason}")
            logger.warning("a pull from %s failed: %s", owner.name, one_line(error))
            if isinstance(error, UnavailableError) or reason == "timeout":
                breaker.trip()
            else:
                breaker.reset()
            # A failed NCCL link is gone, so the next try is over TCP.
            return Outcome(failure=reason, may_retry=reason == "nccl")
        breaker.reset()
        return outcome

    def _breaker(self, owner: ShardRecord) -> Breaker:
        """By name, so that a successor's takes the place of its predecessor's."""
        found = self._breakers.get(owner.name)
        if found is None or found[0] != owner.incarnation:
            found = self._breakers[owner.name] = owner.incarnation, Breaker(_SHUN_S)
        return found[1]

    def _prompt(self, owner: ShardRecord, deadline: float) -> PeerApi:
        """A frozen owner may cost one call's timeout, which leaves time for another owner."""
        return self._find_peer(owner, min(deadline, time.monotonic() + self._timeouts.call_s))

    def _transfer(
        self, owner: ShardRecord, pull: Pull, deadline: float, landed: contextlib.ExitStack
    ) -> Outcome:
        offer = self._prompt(owner, deadline).offer(owner.incarnation, pull.keys, pull.wanted)
        answers = zip(pull.wanted, offer.offsets, strict=True)
        offered = {
            pull.keys[position]: offset for position, offset in answers if offset is not None
        }
        if len(offered) < len(pull.wanted):
            self._counters.add("stale_hints")
        if not offered:
            return Outcome()
        peer, lease_id = self._find_peer(owner, deadline), self._new_lease()
        reserved = self._contents.reserve(lease_id, list(offered), pull.chain, even_if_present=True)
        if not reserved:
            self._give_up(lease_id, peer, offer.ticket)
            return Outcome(failure="invalidated" if reserved is None else "pool_full")
        keys = list(offered)[: len(reserved)]
        move = Move(
            owner=owner,
            peer=peer,
            ticket=offer.ticket,
            keys=keys,
            source=self._contents.extents(keys, map(offered.__getitem__, keys)),
            destination=self._contents.extents(keys, reserved.values()),
            deadline=deadline,
            tcp_only=offer.tcp_only,
        )
        transport = self._run(move, lease_id)
        landed.callback(self._release, lease_id)
        with self._contents as store:
            store.fill(lease_id, pull.transient)
            kept = [key for key in keys if key in store and key not in pull.transient]
        if kept and self._room_for_notices.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):  # the shard is closing
                self._notices.submit(self._tell_stored, owner, kept)
        num_bytes = sum(page.size for page in move.destination)
        self._counters.add(f"pulled_bytes.{transport}", num_bytes)
        return Outcome(
            pulled_bytes={transport: num_bytes},
            failure="pool_full" if len(keys) < len(offered) else None,
        )

    def _fetch(self, owner: ShardRecord, spill: Spill, began_at: float, *, keeps: bool) -> Outcome:
        contents, deadline = self._contents, began_at + self._timeouts.pull_s
        wanted = list(range(len(spill.keys)))
        offer = self._prompt(owner, deadline).offer(owner.incarnation, spill.keys, wanted, False)
        offered = {k: at for k, at in zip(spill.keys, offer.offsets, strict=True) if at is not None}
        if not offered:
            return Outcome()
        peer, lease_id = self._find_peer(owner, deadline), self._new_lease()
        spill = _part_of(spill, offered.__contains__)
        if keeps:
            offsets = contents.reserve_spill(lease_id, spill, began_at)
        else:  # in the pool, so that it takes the transport that a load would
            chain = Chain([], spill.origins[0], began_at)
            reserved = contents.reserve(lease_id, spill.keys, chain, even_if_present=True)
            offsets = list(reserved.values()) if reserved else []
        if not offsets:
            self._give_up(lease_id, peer, offer.ticket)
            return Outcome()
        keys, below = spill.keys[: len(offsets)], contents.host if keeps else None
        move = Move(
            owner=owner,
            peer=peer,
            ticket=offer.ticket,
            keys=keys,
            source=contents.extents(keys, map(offered.__getitem__, keys)),
            destination=contents.extents(keys, offsets),
            deadline=deadline,
            tcp_only=offer.tcp_only or below is not None,
            below=below,
        )
        transport = self._run(move, lease_id)
        with contents:
            is_kept = keeps and contents.stores[-1].commit(lease_id)
            self._release(lease_id)
        return Outcome(pulled_bytes={transport: sum(map(contents.page_bytes, keys)) * is_kept})

    def _run(self, move: Move, lease_id: LeaseId) -> str:
        started, num_bytes = time.monotonic(), sum(page.size for page in move.destination)
        try:
            transport = self._transports.run(move)
        except DeviceStuckError:
            raise  # its slots stay reserved for good: the device may yet write to them
        except BaseException as error:
            if isinstance(error, TransferError) and error.reason == "timeout":
                seconds = max(time.monotonic() - started, self._timeouts.pull_s)
                self._gauges.observe(move.owner, num_bytes, seconds)  # at best
            self._give_up(lease_id, move.peer, move.ticket)
            raise
        self._counters.time(transport, time.monotonic() - started)
        if move.below is None:  # no load goes that way
            self._gauges.observe(move.owner, num_bytes, time.monotonic() - started)
        return transport

    def _tell_stored(self, owner: ShardRecord, keys: list[bytes]) -> None:
        try:
            with contextlib.suppress(KVClusterError):  # then it keeps its copy as a last one
                self._prompt(owner, math.inf).stored(owner.incarnation, keys)
        finally:
            self._room_for_notices.release()

    def _new_lease(self) -> LeaseId:
        return LeaseId(self._incarnation, next(self._lease_numbers))

    def _release(self, lease_id: LeaseId) -> None:
        with self._contents:
            for store in self._contents.stores:
                store.release(lease_id)

    def _give_up(self, lease_id: LeaseId, peer: PeerApi, ticket: bytes) -> None:
        self._release(lease_id)
        with contextlib.suppress(KVClusterError):  # then the owner's lease expires
            peer.settle(ticket)


def _part_of(spill: Spill, wants: Callable[[bytes], bool]) -> Spill:
    chosen = [position for position, key in enumerate(spill.keys) if wants(key)]
    return Spill(
        peer=spill.peer,
        keys=[spill.keys[each] for each in chosen],
        origins=[spill.origins[each] for each in chosen],
        worths=[spill.worths[each] for each in chosen],
    )
