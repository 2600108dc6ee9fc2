"""When NCCL operations are posted, and what happens when they fail.

NCCL has no tags, and a posted operation occupies the GPU until its peer posts too. So a puller
first claims the lanes of both ends, in the order of their incarnations. That one global order
means that no cycle of shards can wait on each other, that two transfers cannot swap, and that
nothing is posted until both ends are ready.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from kvcluster.errors import DeviceStuckError, KVClusterError, TransferError, one_line
from kvcluster.metrics.counters import Counters
from kvcluster.store.records import POOL
from kvcluster.transport.interface import Leased, Tickets, Transfer
from kvcluster.transport.nccl.fabric import Communicator, Fabric, finish
from kvcluster.transport.nccl.lane import Lane
from kvcluster.transport.nccl.ring import Framing, Ring
from kvcluster.transport.nccl.traffic import Traffic

logger = logging.getLogger(__name__)


class LinkPeer(Protocol):
    """This transport's messages to its other end. Any call may raise `KVClusterError`."""

    def claim(self, token: bytes, caller: bytes, recent_bytes: float) -> bytes | None:
        """Returns None if its lane is busy, or else the id of its link to the caller, if any.

        `recent_bytes` is the caller's count of the traffic between the two, by any transport. An
        owner ranks all its readers by these counts, so that those with links compare fairly.
        """

    def unclaim(self, token: bytes) -> None: ...

    def join(self, token: bytes, caller: bytes, unique_id: bytes) -> bool:
        """Starts its half of a join, and returns at once. False if it has all its links, and the
        traffic between the two does not justify dropping one."""

    def send(
        self,
        token: bytes,
        caller: bytes,
        ticket: bytes,
        pages: list[int],
        framing: Framing,
        timeout_s: float,
    ) -> list[int]:
        """Sends a range of the ticket's pages, and returns their checksums."""


@dataclass(frozen=True)
class Patience:
    claim_wait_s: float = 0.25
    """How long a pull waits for each lane before it takes TCP."""
    claim_ttl_s: float = 3.0
    abort_s: float = 5.0
    rejoin_s: float = 2.0


@dataclass(frozen=True)
class _Link:
    unique_id: bytes
    communicator: Communicator


class NcclLinks:
    """One shard's links, by the peer's incarnation. It also serves `LinkPeer`."""

    def __init__(
        self,
        fabric: Fabric,
        incarnation: bytes,
        tickets: Tickets,
        max_links: int,
        counters: Counters,
        patience: Patience | None = None,
    ) -> None:
        self.traffic = Traffic(time.monotonic)
        self._fabric = fabric
        self._incarnation = incarnation
        self._tickets = tickets
        self._max_links = max_links
        self._counters = counters
        self._patience = patience or Patience()
        self._lane = Lane()
        self._ring = Ring(fabric)
        self._links: dict[bytes, _Link] = {}  # changed only by jobs on the lane
        self._next_join_at: dict[bytes, float] = {}
        self._refused_id: bytes | None = None  # kept for the next invitation: unused ids leak

    @property
    def num_links(self) -> int:
        return len(self._links)

    def is_ready_for(self, peer: LinkPeer, owner: bytes) -> bool:
        """True if there is a link. If there is none, it may begin one in the background."""
        if owner in self._links:
            return True
        now = time.monotonic()
        if now >= self._next_join_at.get(owner, 0) and self._has_room_for(owner):
            self._next_join_at[owner] = now + self._patience.rejoin_s
            threading.Thread(
                target=self._invite, args=(peer, owner), name="kvcluster-invite", daemon=True
            ).start()
        return False

    def receive(self, peer: LinkPeer, transfer: Transfer) -> bool:
        """As `Transport.read`. False if the link has gone, or a lane is busy."""
        owner, deadline = transfer.owner.incarnation, transfer.deadline
        with self._both_lanes(peer, owner) as claim:
            if claim is None:
                return False
            if not self._is_linked(owner, claim.link_id):  # the other end has dropped it
                self._lane.run(claim.token, lambda: self._drop(owner), self._patience.abort_s)
                return False
            source = transfer.offsets if transfer.tier == POOL else None
            framing, cancel = self._ring.framing(source, transfer.destination), threading.Event()
            ours = Leased(transfer.keys, transfer.destination)
            receiving = self._start(claim.token, owner, ours, framing, deadline, cancel)
            asked = transfer.ticket, transfer.pages, framing, deadline - time.monotonic()
            try:
                sent = peer.send(claim.token, self._incarnation, *asked)
                claim.used_by_peer = True
            except BaseException:
                cancel.set()
                self._outcome(receiving, deadline)  # the device must stop before we return
                raise
        if self._outcome(receiving, deadline) != sent:
            raise TransferError("a page that came over NCCL failed its checksum", "checksum")
        return True

    def claim(self, token: bytes, caller: bytes, recent_bytes: float) -> bytes | None:
        self.traffic.raise_to(caller, recent_bytes)
        if not self._claim_own(token):
            return None
        link = self._links.get(caller)
        return link.unique_id if link else b""

    def unclaim(self, token: bytes) -> None:
        self._lane.unclaim(token)

    def join(self, token: bytes, caller: bytes, unique_id: bytes) -> bool:
        if not self._has_room_for(caller):
            return False
        self._connect(token, caller, unique_id)
        return True

    def send(
        self,
        token: bytes,
        caller: bytes,
        ticket: bytes,
        pages: list[int],
        framing: Framing,
        timeout_s: float,
    ) -> list[int]:
        deadline, leased = time.monotonic() + timeout_s, self._tickets.open_range(ticket, pages)
        try:
            sending = self._start(token, caller, leased, framing, deadline, None)
            checksums = self._outcome(sending, deadline)
        except DeviceStuckError as error:  # stuck here, which puts no page of the caller's at risk
            raise TransferError(str(error), "nccl") from None
        if not self._tickets.close_range(ticket, pages):
            raise TransferError("the owner's lease ran out during the pull", "lease")
        return checksums

    def prune(self, live: Collection[bytes]) -> None:
        """Frees the memory of links to shards that have gone, if the lane is idle."""
        for peer in list(self._next_join_at):
            if peer not in live:
                del self._next_join_at[peer]
        self.traffic.keep_only(live)
        gone, token = [peer for peer in list(self._links) if peer not in live], os.urandom(8)
        if gone and self._lane.claim(token, 0, self._patience.claim_ttl_s):
            self._lane.run(token, lambda: list(map(self._drop, gone)), expected_s=0)

    def close(self) -> None:
        self.prune(())
        self._lane.close()

    def _connect(self, token: bytes, peer: bytes, unique_id: bytes) -> None:
        def connect() -> None:
            try:
                self._drop(peer)
                if len(self._links) >= self._max_links:
                    # Its other end finds out at the next claim between the two.
                    self._drop(min(self._links, key=self.traffic.recent_bytes))
                communicator = self._fabric.join(unique_id, int(self._incarnation > peer))
                self._links[peer] = _Link(unique_id, communicator)
                self._counters.add("nccl_joins")
            except Exception as error:
                self._note_failed_join(error)

        self._lane.run(token, connect, expected_s=0)  # pulls take TCP meanwhile, without waiting

    def _start(
        self,
        token: bytes,
        peer: bytes,
        ours: Leased,
        framing: Framing,
        deadline: float,
        cancel: threading.Event | None,
    ) -> Future[list[int]]:
        """Queues one end of a transfer. The receiving end is the one that can be cancelled."""

        def transfer() -> list[int]:
            try:
                link = self._links[peer].communicator
                wait_for_wire = partial(finish, link, deadline, cancel)
                move = self._ring.receive if cancel else self._ring.send
                return move(link, *ours, framing, wait_for_wire)
            except Exception as error:
                # The ends may now disagree on what is posted, so the link is never used again.
                self._drop(peer)
                raise TransferError(f"NCCL failed: {one_line(error)}", "nccl") from None

        return self._lane.run(token, transfer, deadline - time.monotonic())

    def _outcome(self, future: Future[list[int]], deadline: float) -> list[int]:
        wait([future], max(deadline + self._patience.abort_s - time.monotonic(), 0))
        if not future.done():
            raise DeviceStuckError("NCCL did not stop when it was aborted", "stuck")
        return future.result()

    def _drop(self, peer: bytes) -> None:
        if link := self._links.pop(peer, None):
            self._counters.add("nccl_aborts")
            try:
                link.communicator.abort()
            except Exception as error:
                raise DeviceStuckError(f"NCCL's abort failed: {one_line(error)}", "stuck") from None

    def _invite(self, peer: LinkPeer, owner: bytes) -> None:
        try:
            with self._both_lanes(peer, owner) as claim:
                if (
                    claim
                    and not self._is_linked(owner, claim.link_id)
                    and self._has_room_for(owner)
                ):
                    unique_id = self._refused_id or self._fabric.unique_id()
                    self._refused_id = None
                    # Ours starts second: a join that the peer refused could never be stopped.
                    claim.used_by_peer = peer.join(claim.token, self._incarnation, unique_id)
                    if claim.used_by_peer:
                        self._connect(claim.token, owner, unique_id)
                    else:
                        self._refused_id = unique_id
        except Exception as error:
            self._note_failed_join(error)

    @contextlib.contextmanager
    def _both_lanes(self, peer: LinkPeer, owner: bytes) -> Iterator["_Claim | None"]:
        token, claim = os.urandom(8), None
        ours_first = self._incarnation < owner
        try:
            if not ours_first or self._claim_own(token):
                link_id = peer.claim(token, self._incarnation, self.traffic.recent_bytes(owner))
                claim = None if link_id is None else _Claim(token, link_id)
            yield claim if claim and (ours_first or self._claim_own(token)) else None
        finally:
            self._lane.unclaim(token)
            if claim and not claim.used_by_peer:
                with contextlib.suppress(KVClusterError):  # then it lapses by itself
                    peer.unclaim(token)

    def _claim_own(self, token: bytes) -> bool:
        return self._lane.claim(token, self._patience.claim_wait_s, self._patience.claim_ttl_s)

    def _is_linked(self, peer: bytes, their_link_id: bytes) -> bool:
        link = self._links.get(peer)
        return link is not None and link.unique_id == their_link_id

    def _has_room_for(self, peer: bytes) -> bool:
        linked = list(self._links)
        if peer in linked or len(linked) < self._max_links:
            return True
        return self.traffic.justifies(peer, linked)

    def _note_failed_join(self, error: Exception) -> None:
        self._counters.add("nccl_failed_joins")
        logger.warning("an NCCL join failed, so pulls stay on TCP: %s", one_line(error))


@dataclass
class _Claim:
    token: bytes
    link_id: bytes
    used_by_peer: bool = False
