"""The transport between shards on one node: a copy from the owner's mapped memory."""

import logging
import threading
from collections.abc import Collection
from typing import Protocol

from kvcluster.copy.between import copy_between
from kvcluster.errors import PoolError, TransferError, UnavailableError
from kvcluster.memory.mapping import MediaConnection, Shareable
from kvcluster.memory.medium import Medium, Slots
from kvcluster.protocol.peer import PeerApi
from kvcluster.protocol.records import Placement, ShardRecord
from kvcluster.rpc.calls import Channel, serve
from kvcluster.store.records import DISK, POOL
from kvcluster.transport.interface import Tickets, Transfer

logger = logging.getLogger(__name__)


class _Validator(Protocol):
    """Served on a local socket, since a Ray call would take longer than a range's copy."""

    def close_range(self, ticket: bytes, pages: list[int]) -> bool: ...


class _Neighbour:
    def __init__(self, owner: ShardRecord, gpu: str | None, call_s: float) -> None:
        self.connection = MediaConnection(owner.socket, call_s)
        if self.connection.incarnation != owner.incarnation:
            raise UnavailableError(f"{owner.name} has restarted")
        self.channel = Channel(f"{owner.socket}/mapped")
        self.tiers: dict[int, Shareable | None] = {}
        """None for one that cannot be mapped."""
        self._name, self._gpu = owner.name, gpu
        self._mapping = threading.Lock()

    def tier(self, number: int) -> Shareable | None:
        with self._mapping:
            if number not in self.tiers:
                try:
                    medium = self.connection.map(number, prefault=False, from_gpu=self._gpu)
                except PoolError as error:
                    logger.warning("pulls from %s will use TCP: %s", self._name, str(error))
                    self.tiers[number] = None
                else:
                    self.tiers[number] = medium
            return self.tiers[number]

    def close(self) -> None:
        self.tiers.clear()  # now, since an error's traceback may keep this object for long
        self.channel.close()


class MappedTransport:
    name = "mapped"
    range_bytes = 256 << 20
    concurrency = 1  # a large copy on the host already takes several threads

    def __init__(self, placement: Placement, socket: str, tickets: Tickets, call_s: float) -> None:
        self._placement = placement
        self._call_s = call_s
        self._neighbours: dict[bytes, _Neighbour] = {}
        self._server = serve(f"{socket}/mapped", _Validator, tickets)

    def joins(self, owner: ShardRecord, peer: PeerApi, tier: int, destination: Medium) -> bool:
        # It goes by Ray node and not by machine, so that local mode takes a cluster's paths.
        if owner.placement.node_id != self._placement.node_id:
            return False
        if tier == POOL and owner.placement.gpu and not self._placement.gpu:
            return False
        return tier == DISK or self._neighbour(owner).tier(tier) is not None

    def read(self, transfer: Transfer) -> bool:
        neighbour = self._neighbour(transfer.owner)
        if not _copy(neighbour, transfer):
            return False
        validator = neighbour.channel.bind(_Validator, self._call_s)
        if not validator.close_range(transfer.ticket, transfer.pages):
            raise TransferError("the owner's lease ran out during the copy", "lease")
        return True

    def tidy(self, live: Collection[bytes] | None) -> None:
        """A mapping keeps a dead shard's memory allocated, where its successor needs it."""
        for incarnation, neighbour in list(self._neighbours.items()):
            if not neighbour.connection.is_alive() or not (live is None or incarnation in live):
                self._neighbours.pop(incarnation, None)
                neighbour.close()

    def close(self) -> None:
        self._server.close()
        self.tidy(())

    def _neighbour(self, owner: ShardRecord) -> _Neighbour:
        return self._neighbours.get(owner.incarnation) or self._neighbours.setdefault(
            owner.incarnation, _Neighbour(owner, self._placement.gpu, self._call_s)
        )


def _copy(neighbour: _Neighbour, transfer: Transfer) -> bool:
    """This is a function of its own, so that no later traceback keeps the medium mapped."""
    destination = transfer.destination
    if (medium := neighbour.tier(transfer.tier)) is not None:
        copy_between(Slots(medium, transfer.offsets, destination.page_bytes), destination)
    return medium is not None
