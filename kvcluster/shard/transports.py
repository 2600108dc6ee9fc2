"""The puller's side of one transfer: picks the transport and runs it."""

import contextlib
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

from kvcluster.errors import PoolError, TransferError, UnavailableError
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import Extent
from kvcluster.memory.host import HostBuffer, HostMemory
from kvcluster.memory.mapping import MappedPool, PoolMemory
from kvcluster.protocol.engine import PeerApi
from kvcluster.protocol.records import Placement, ShardRecord
from kvcluster.transport.nccl.links import NcclLinks
from kvcluster.transport.tcp import server as tcp

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Move:
    owner: ShardRecord
    peer: PeerApi
    ticket: bytes
    keys: list[bytes]
    source: list[Extent]
    destination: list[Extent]
    deadline: float
    tcp_only: bool = False
    below: HostBuffer | None = None
    """The host tier, if `destination` is there. Only TCP reaches it."""


class Transports:
    def __init__(
        self, placement: Placement, memory: PoolMemory, links: NcclLinks | None, call_s: float
    ) -> None:
        self._placement = placement
        self._memory = memory
        self._links = links
        self._call_s = call_s
        self._neighbours: dict[bytes, MappedPool | None] = {}  # None: it cannot be mapped

    def is_near(self, owner: ShardRecord) -> bool:
        """By Ray node and not by machine, so that local mode takes a cluster's paths."""
        return owner.placement.node_id == self._placement.node_id

    def run(self, move: Move) -> str:
        """Fills the destination, settles the ticket, and names the transport that it used."""
        if self.is_near(move.owner):
            if not move.tcp_only and self._copy_from_neighbour(move):
                # Here, or the traceback of a dead owner's error would keep its pool mapped.
                if not move.peer.settle(move.ticket):
                    raise TransferError("the owner's lease ran out during the copy", "lease")
                return "mapped"
        elif (
            self._links
            and not move.tcp_only
            and move.owner.placement.gpu
            and self._links.pull(
                move.peer,
                move.owner.incarnation,
                move.ticket,
                move.keys,
                move.source,
                move.destination,
                move.deadline,
            )
        ):
            return "nccl"
        tcp.pull(
            move.owner.tcp_address,
            move.ticket,
            move.keys,
            cast(PoolMemory, move.below) if move.below else self._memory,
            move.destination,
            move.deadline,
        )
        return "tcp"

    def unmap_dead(self) -> None:
        """A mapping keeps a dead shard's memory allocated, where its successor needs it."""
        for incarnation, pool in list(self._neighbours.items()):
            if pool and not pool.is_alive():
                self._neighbours.pop(incarnation, None)

    def prune(self, live: Collection[bytes]) -> None:
        for incarnation in set(self._neighbours) - set(live):
            self._neighbours.pop(incarnation, None)
        if self._links:
            self._links.prune(live)

    def _copy_from_neighbour(self, move: Move) -> bool:
        pool = self._mapping(move.owner)
        ours, theirs = self._memory, pool.memory if pool else None
        if isinstance(ours, HostMemory) and isinstance(theirs, HostMemory):  # noqa: SIM114
            ours.copy_from(theirs, move.source, move.destination)
        elif isinstance(ours, DeviceMemory) and isinstance(theirs, DeviceMemory):
            ours.copy_from(theirs, move.source, move.destination)
        else:
            return False
        return True

    def _mapping(self, owner: ShardRecord) -> MappedPool | None:
        with contextlib.suppress(KeyError):
            return self._neighbours[owner.incarnation]
        try:
            pool = MappedPool(
                owner.socket, self._call_s, prefault=False, from_gpu=self._placement.gpu
            )
        except PoolError as error:
            logger.warning("pulls from %s will use TCP: %s", owner.name, error)
            self._neighbours[owner.incarnation] = None
            return None
        if pool.incarnation != owner.incarnation:
            raise UnavailableError(f"{owner.name} has restarted")
        self._neighbours[owner.incarnation] = pool
        return pool
