"""Completes a chain in this shard from the shards that hold the rest."""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable

from kvcluster.config.schema import Timeouts
from kvcluster.errors import (
    DeviceStuckError,
    KVClusterError,
    TransferError,
    UnavailableError,
    one_line,
)
from kvcluster.index.directory import Directory
from kvcluster.index.records import ShardRecord
from kvcluster.keys.ranks import split_key
from kvcluster.metrics.counters import Counters
from kvcluster.shard.api import Held, PeerApi
from kvcluster.shard.contents import Contents
from kvcluster.shard.flights import Flights
from kvcluster.shard.transports import Move, Transports
from kvcluster.store.hits import leading
from kvcluster.store.records import LeaseId, Origin

logger = logging.getLogger(__name__)

PeerFinder = Callable[[ShardRecord, float], PeerApi]
"""A shard's `PeerApi`, whose calls end by the given deadline."""

_SHUN_S = 2.0


class _PoolFullError(TransferError):
    pass


class Puller:
    def __init__(
        self,
        incarnation: bytes,
        contents: Contents,
        directory: Directory,
        find_peer: PeerFinder,
        transports: Transports,
        timeouts: Timeouts,
        counters: Counters,
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._directory = directory
        self._find_peer = find_peer
        self._transports = transports
        self._timeouts = timeouts
        self._counters = counters
        self._lease_numbers = itertools.count()
        self._flights = Flights()
        self._shunned_until: dict[bytes, float] = {}

    def hold(self, lease_id: LeaseId, keys: list[bytes], origin: Origin) -> Held:
        """Leases the chain's first pages, as many as can be had by the deadline."""
        deadline = time.monotonic() + self._timeouts.pull_s
        pulled: Counter[str] = Counter()
        failure = None
        found = self._pin(lease_id, keys)
        try:
            holders = self._find_holders(keys, found)
        except KVClusterError:
            holders, failure = {}, "index"
        while time.monotonic() < deadline and (choice := self._choose(holders, found)):
            owner, wanted = choice
            try:
                with self._flights.lead([keys[position] for position in wanted], deadline) as leads:
                    # Another load's pull may have brought them meanwhile.
                    found = self._pin(lease_id, keys)
                    if not leads or found[wanted[0]] is not None:
                        continue
                    pulled.update(self._pull(owner, keys, wanted, origin, deadline))
            except _PoolFullError:
                failure = "pool_full"
                break
            except Exception as error:
                failure = self._note_failure(owner, error)
                if failure == "nccl":  # that link is gone, and the owner gets a try over TCP
                    continue
            found = self._pin(lease_id, keys)
            for position in wanted:  # whatever came of it, this owner is not asked for them again
                del holders[position][owner.incarnation]
        return Held(leading(found), dict(pulled), failure if None in found else None)

    def _pin(self, lease_id: LeaseId, keys: list[bytes]) -> list[int | None]:
        with self._contents as store:
            return store.pin(lease_id, keys, self._timeouts.lease_s)

    def _find_holders(
        self, keys: list[bytes], found: list[int | None]
    ) -> dict[int, dict[bytes, ShardRecord]]:
        """For each missing position, the other shards that the index lists."""
        missing = [position for position, offset in enumerate(found) if offset is None]
        holders: dict[int, dict[bytes, ShardRecord]] = {}
        # The first alone, so that a plain miss costs one small probe.
        for positions in (missing[:1], missing[1:]):
            if not positions or not all(holders.values()):
                break
            tags, hashes = zip(*(split_key(keys[position]) for position in positions), strict=True)
            members, listed = self._directory.probe(list(hashes))
            for position, tag, entries in zip(positions, tags, listed, strict=True):
                holders[position] = {
                    entry.incarnation: members.shards[entry.incarnation]
                    for entry in entries
                    if entry.slice_tag == tag and entry.incarnation != self._incarnation
                }
        return holders

    def _choose(
        self, holders: dict[int, dict[bytes, ShardRecord]], found: list[int | None]
    ) -> tuple[ShardRecord, list[int]] | None:
        """An owner of the first missing page, and the missing pages that it has from there on."""
        missing = [position for position, offset in enumerate(found) if offset is None]
        now = time.monotonic()
        choices = [
            (owner, leading(p if incarnation in holders.get(p, ()) else None for p in missing))
            for incarnation, owner in (holders.get(missing[0], {}) if missing else {}).items()
            if self._shunned_until.get(incarnation, 0) <= now
        ]
        return max(
            choices,
            key=lambda each: (self._transports.is_near(each[0]), len(each[1])),
            default=None,
        )

    def _pull(
        self,
        owner: ShardRecord,
        keys: list[bytes],
        wanted: list[int],
        origin: Origin,
        deadline: float,
    ) -> dict[str, int]:
        # A frozen owner may cost one call's timeout, which leaves time for another owner.
        prompt = self._find_peer(owner, min(deadline, time.monotonic() + self._timeouts.call_s))
        offer = prompt.offer(owner.incarnation, keys[: wanted[-1] + 1], wanted)
        if len(offer.offsets) < len(wanted):
            self._counters.add("stale_hints")
        if not offer.offsets:
            return {}
        peer = self._find_peer(owner, deadline)
        offered = [keys[position] for position in wanted[: len(offer.offsets)]]
        lease_id = LeaseId(self._incarnation, next(self._lease_numbers))
        with self._contents as store:
            reserved = store.reserve(lease_id, offered, origin, even_if_present=True)
        if not reserved:
            self._give_up(lease_id, peer, offer.ticket)
            raise _PoolFullError("every page of the pool is leased")
        moved = offered[: len(reserved)]
        move = Move(
            owner=owner,
            peer=peer,
            ticket=offer.ticket,
            keys=moved,
            source=self._contents.extents(moved, offer.offsets[: len(moved)]),
            destination=self._contents.extents(moved, reserved.values()),
            deadline=deadline,
        )
        try:
            transport = self._transports.run(move)
        except DeviceStuckError:
            raise  # its slots stay reserved for good: the device may yet write to them
        except BaseException:
            self._give_up(lease_id, peer, offer.ticket)
            raise
        with self._contents as store:
            store.commit(lease_id)
        num_bytes = sum(page.size for page in move.destination)
        self._counters.add(f"pulled_bytes.{transport}", num_bytes)
        return {transport: num_bytes}

    def _give_up(self, lease_id: LeaseId, peer: PeerApi, ticket: bytes) -> None:
        with self._contents as store:
            store.release(lease_id)
        with contextlib.suppress(KVClusterError):  # then the owner's lease expires
            peer.settle(ticket)

    def _note_failure(self, owner: ShardRecord, error: Exception) -> str:
        reason = error.reason if isinstance(error, TransferError) else "peer"
        self._counters.add(f"failed_pulls.{reason}")
        logger.warning("a pull from %s failed: %s", owner.name, one_line(error))
        if isinstance(error, UnavailableError) or reason == "timeout":
            now = time.monotonic()
            still = {each: until for each, until in self._shunned_until.items() if until > now}
            self._shunned_until = still | {owner.incarnation: now + _SHUN_S}
        return reason
