"""One exchange with another shard. A failure is an outcome, and is counted."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from kvcluster.config.schema import Timeouts
from kvcluster.errors import (
    DeviceStuckError,
    KVClusterError,
    TransferError,
    UnavailableError,
    one_line,
)
from kvcluster.index.records import ShardRecord
from kvcluster.metrics.counters import Counters
from kvcluster.shard.api import Chain, PeerApi
from kvcluster.shard.contents import Contents
from kvcluster.shard.flights import Flights
from kvcluster.shard.transports import Move, Transports
from kvcluster.store.records import LeaseId

logger = logging.getLogger(__name__)

PeerFinder = Callable[[ShardRecord, float], PeerApi]
"""A shard's `PeerApi`, whose calls end by the given deadline."""
Item = TypeVar("Item")

_SHUN_S = 2.0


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
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._find_peer = find_peer
        self._transports = transports
        self._timeouts = timeouts
        self._counters = counters
        self._lease_numbers = itertools.count()
        self._flights = Flights()
        self._shunned_until: dict[bytes, float] = {}

    def choose(
        self, shards: Mapping[bytes, ShardRecord], claims: Mapping[bytes, list[Item]]
    ) -> tuple[ShardRecord, list[Item]]:
        """An owner on this node if there is one, and then the one that claims the most."""
        best = max(
            claims, key=lambda each: (self._transports.is_near(shards[each]), len(claims[each]))
        )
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

    def _attempt(self, owner: ShardRecord, exchange: Callable[[], Outcome]) -> Outcome:
        now = time.monotonic()
        if now < self._shunned_until.get(owner.incarnation, 0):
            return Outcome(failure="peer")
        try:
            return exchange()
        except Exception as error:
            reason = error.reason if isinstance(error, TransferError) else "peer"
            self._counters.add(f"failed_pulls.{reason}")
            logger.warning("a pull from %s failed: %s", owner.name, one_line(error))
            if isinstance(error, UnavailableError) or reason == "timeout":
                still = {each: until for each, until in self._shunned_until.items() if until > now}
                self._shunned_until = still | {owner.incarnation: time.monotonic() + _SHUN_S}
            # A failed NCCL link is gone, so the next try is over TCP.
            return Outcome(failure=reason, may_retry=reason == "nccl")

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
        peer, lease_id = (
            self._find_peer(owner, deadline),
            LeaseId(self._incarnation, next(self._lease_numbers)),
        )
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
        try:
            transport = self._transports.run(move)
        except DeviceStuckError:
            raise  # its slots stay reserved for good: the device may yet write to them
        except BaseException:
            self._give_up(lease_id, peer, offer.ticket)
            raise
        landed.callback(self._release, lease_id)
        with self._contents as store:
            store.fill(lease_id, pull.transient)
        num_bytes = sum(page.size for page in move.destination)
        self._counters.add(f"pulled_bytes.{transport}", num_bytes)
        return Outcome(
            pulled_bytes={transport: num_bytes},
            failure="pool_full" if len(keys) < len(offered) else None,
        )

    def _release(self, lease_id: LeaseId) -> None:
        with self._contents as store:
            store.release(lease_id)

    def _give_up(self, lease_id: LeaseId, peer: PeerApi, ticket: bytes) -> None:
        self._release(lease_id)
        with contextlib.suppress(KVClusterError):  # then the owner's lease expires
            peer.settle(ticket)
