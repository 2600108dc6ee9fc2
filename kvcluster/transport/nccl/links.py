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
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Protocol

from kvcluster.errors import DeviceStuckError, KVClusterError, TransferError, one_line
from kvcluster.memory.extents import Extent, coalesce, joint_runs
from kvcluster.metrics.counters import Counters
from kvcluster.transport.nccl.fabric import Communicator, Fabric, finish
from kvcluster.transport.nccl.lane import Lane

logger = logging.getLogger(__name__)


class LinkPeer(Protocol):
    """The other end, reached through Ray. Any call may raise `KVClusterError`."""

    def nccl_claim(self, token: bytes, caller: bytes) -> bytes | None:
        """None if its lane is busy; else the id of its link to the caller, empty if none."""

    def nccl_unclaim(self, token: bytes) -> None: ...

    def nccl_join(self, token: bytes, caller: bytes, unique_id: bytes) -> bool:
        """Starts its half of a join, and returns at once. False if it has all its links."""

    def nccl_send(
        self, token: bytes, caller: bytes, ticket: bytes, runs: list[int], timeout_s: float
    ) -> list[int]:
        """Sends the ticket's first pages, coalesced into `runs`, and returns their checksums."""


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
    """One shard's links, by the peer's incarnation."""

    def __init__(
        self,
        fabric: Fabric,
        incarnation: bytes,
        max_links: int,
        counters: Counters,
        patience: Patience | None = None,
    ) -> None:
        self._fabric = fabric
        self._incarnation = incarnation
        self._max_links = max_links
        self._counters = counters
        self._patience = patience or Patience()
        self._lane = Lane()
        self._links: dict[bytes, _Link] = {}  # changed only by jobs on the lane
        self._next_join_at: dict[bytes, float] = {}
        self._refused_id: bytes | None = None  # kept for the next invitation: unused ids leak

    @property
    def num_links(self) -> int:
        return len(self._links)

    def pull(
        self,
        peer: LinkPeer,
        owner: bytes,
        ticket: bytes,
        keys: Sequence[bytes],
        source: Sequence[Extent],
        destination: Sequence[Extent],
        deadline: float,
    ) -> bool:
        """False, with the ticket unused, if there is no link yet or a lane is busy.

        After a `TransferError` the destination holds anything. After a `DeviceStuckError` it
        may still be written, and must never be used again.
        """
        if owner not in self._links:
            self._join_soon(peer, owner)
            return False
        with self._both_lanes(peer, owner) as claim:
            if claim is None:
                return False
            if not self._is_linked(owner, claim.link_id):  # the other end has dropped it
                self._lane.run(claim.token, lambda: self._drop(owner), self._patience.abort_s)
                return False
            runs, cancel = joint_runs(source, destination), threading.Event()
            receiving = self._start(claim.token, owner, keys, destination, runs, deadline, cancel)
            try:
                sent = peer.nccl_send(
                    claim.token, self._incarnation, ticket, runs, deadline - time.monotonic()
                )
                claim.used_by_peer = True
            except BaseException:
                cancel.set()
                self._outcome(receiving, deadline)  # the device must stop before we return
                raise
        if self._outcome(receiving, deadline) != sent:
            raise TransferError("a page that came over NCCL failed its checksum", "checksum")
        return True

    def claim(self, token: bytes, caller: bytes) -> bytes | None:
        if not self._claim_own(token):
            return None
        link = self._links.get(caller)
        return link.unique_id if link else b""

    def unclaim(self, token: bytes) -> None:
        self._lane.unclaim(token)

    def join(self, token: bytes, peer: bytes, unique_id: bytes) -> bool:
        if not self._has_room_for(peer):
            return False

        def connect() -> None:
            try:
                self._drop(peer)
                communicator = self._fabric.join(unique_id, int(self._incarnation > peer))
                self._links[peer] = _Link(unique_id, communicator)
                self._counters.add("nccl_joins")
            except Exception as error:
                self._note_failed_join(error)

        self._lane.run(token, connect, expected_s=0)  # pulls take TCP meanwhile, without waiting
        return True

    def send(
        self,
        token: bytes,
        caller: bytes,
        keys: Sequence[bytes],
        pages: Sequence[Extent],
        runs: list[int],
        timeout_s: float,
    ) -> list[int]:
        deadline = time.monotonic() + timeout_s
        return self._outcome(
            self._start(token, caller, keys, pages, runs, deadline, None), deadline
        )

    def prune(self, live: Collection[bytes]) -> None:
        """Frees the memory of links to shards that have gone, if the lane is idle."""
        for peer in list(self._next_join_at):
            if peer not in live:
                del self._next_join_at[peer]
        gone, token = [peer for peer in list(self._links) if peer not in live], os.urandom(8)
        if gone and self._lane.claim(token, 0, self._patience.claim_ttl_s):
            self._lane.run(token, lambda: list(map(self._drop, gone)), expected_s=0)

    def close(self) -> None:
        self.prune(())
        self._lane.close()

    def _start(
        self,
        token: bytes,
        peer: bytes,
        keys: Sequence[bytes],
        pages: Sequence[Extent],
        runs: list[int],
        deadline: float,
        cancel: threading.Event | None,
    ) -> Future[list[int]]:
        """Queues one end of a transfer. The receiving end is the one that can be cancelled."""

        def transfer() -> list[int]:
            try:
                communicator = self._links[peer].communicator
                communicator.post(coalesce(pages, runs), sending=cancel is None)
                finish(communicator, deadline, cancel)
                return self._fabric.checksums(keys, pages)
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

    def _join_soon(self, peer: LinkPeer, owner: bytes) -> None:
        now = time.monotonic()
        if self._has_room_for(owner) and now >= self._next_join_at.get(owner, 0):
            self._next_join_at[owner] = now + self._patience.rejoin_s
            threading.Thread(
                target=self._invite, args=(peer, owner), name="kvcluster-invite", daemon=True
            ).start()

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
                    claim.used_by_peer = peer.nccl_join(claim.token, self._incarnation, unique_id)
                    if claim.used_by_peer:
                        self.join(claim.token, owner, unique_id)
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
                link_id = peer.nccl_claim(token, self._incarnation)
                claim = None if link_id is None else _Claim(token, link_id)
            yield claim if claim and (ours_first or self._claim_own(token)) else None
        finally:
            self._lane.unclaim(token)
            if claim and not claim.used_by_peer:
                with contextlib.suppress(KVClusterError):  # then it lapses by itself
                    peer.nccl_unclaim(token)

    def _claim_own(self, token: bytes) -> bool:
        return self._lane.claim(token, self._patience.claim_wait_s, self._patience.claim_ttl_s)

    def _is_linked(self, peer: bytes, their_link_id: bytes) -> bool:
        link = self._links.get(peer)
        return link is not None and link.unique_id == their_link_id

    def _has_room_for(self, peer: bytes) -> bool:
        return peer in self._links or len(self._links) < self._max_links

    def _note_failed_join(self, error: Exception) -> None:
        self._counters.add("nccl_failed_joins")
        logger.warning("an NCCL join failed, so pulls stay on TCP: %s", one_line(error))


@dataclass
class _Claim:
    token: bytes
    link_id: bytes
    used_by_peer: bool = False
