"""NCCL as a `Transport`. It joins every tier of two GPU shards on different nodes."""

from collections.abc import Collection
from functools import partial

from kvcluster.memory.medium import Medium
from kvcluster.protocol.peer import PeerApi
from kvcluster.protocol.records import Placement, ShardRecord
from kvcluster.rpc.calls import proxy
from kvcluster.transport.interface import Transfer
from kvcluster.transport.nccl.links import LinkPeer, NcclLinks


class NcclTransport:
    name = "nccl"
    range_bytes = 512 << 20  # each range costs two Ray calls, and holds both lanes
    concurrency = 1

    def __init__(self, placement: Placement, links: NcclLinks) -> None:
        self.links = links
        self._placement = placement

    def joins(self, owner: ShardRecord, peer: PeerApi, tier: int, destination: Medium) -> bool:
        return self._could_link(owner) and self.links.is_ready_for(
            self._other_end(peer), owner.incarnation
        )

    def read(self, transfer: Transfer) -> bool:
        return self.links.receive(self._other_end(transfer.peer), transfer)

    def note_read(self, owner: ShardRecord, num_bytes: int) -> None:
        """Counts a read by any transport, since a peer on TCP must be able to earn a link."""
        if self._could_link(owner):
            self.links.traffic.add(owner.incarnation, num_bytes)

    def tidy(self, live: Collection[bytes] | None) -> None:
        if live is not None:
            self.links.prune(live)

    def close(self) -> None:
        self.links.close()

    def _could_link(self, owner: ShardRecord) -> bool:
        return bool(owner.placement.gpu) and owner.placement.node_id != self._placement.node_id

    def _other_end(self, peer: PeerApi) -> LinkPeer:
        return proxy(LinkPeer, partial(peer.call_transport, self.name))
