"""What a transport needs of an owner: a record, and pages under tickets."""

import os
import threading

from kvcluster.errors import TransferError
from kvcluster.memory.medium import Slots
from kvcluster.protocol.peer import TICKET_BYTES
from kvcluster.protocol.records import Placement, ShardRecord
from kvcluster.transport.interface import Leased


def record_of(incarnation=b"owner", node=0, gpu=None, socket="", tcp_address=("127.0.0.1", 0)):
    return ShardRecord(
        placement=Placement(node=node, node_id=f"{node:08x}", slot=0, gpu=gpu),
        incarnation=incarnation,
        started_at=0,
        pid=0,
        socket=socket,
        tcp_address=tcp_address,
        block_size=16,
        timeouts={},
        geometry=None,
        ranks=(),
        stored=(),
        stats=None,
    )


class SimpleTickets:
    """Implements `Tickets` without a store. Clear `is_held` to lose every lease during its read."""

    def __init__(self):
        self.is_held = True
        self.ended = []
        self._lock = threading.RLock()
        self._granted = {}

    def grant(self, keys, slots, ticket=None):
        ticket = ticket or os.urandom(TICKET_BYTES)
        self._granted[ticket] = keys, slots, set(range(len(keys)))
        return ticket

    def open_range(self, ticket, pages):
        with self._lock:
            keys, slots, unread = self._granted.get(ticket, (None, None, set()))
            if not pages or len(unread.intersection(pages)) != len(pages):
                raise TransferError("the owner refused the ticket", "ticket")
        offsets = [slots.offsets[page] for page in pages]
        return Leased([keys[page] for page in pages], slots._replace(offsets=offsets))

    def close_range(self, ticket, pages):
        with self._lock:
            if ticket not in self._granted:
                return False
            *_, unread = self._granted[ticket]
            is_good = self.is_held and unread.issuperset(pages)
            unread.difference_update(pages)
            if not (is_good and unread):
                self.end(ticket)
            return is_good

    def end(self, ticket):
        with self._lock:
            if self._granted.pop(ticket, None):
                self.ended.append(ticket)


def slots_at(medium, numbers, page_bytes):
    return Slots(medium, [number * page_bytes for number in numbers], page_bytes)


def page_contents(slots):
    return [slots.medium.array[at : at + slots.page_bytes].tobytes() for at in slots.offsets]


def after_copy(source, destination):
    """Returns what the whole destination medium would hold after the copy."""
    expected, size = destination.medium.array.copy(), source.page_bytes
    for origin, target in zip(source.offsets, destination.offsets, strict=True):
        expected[target : target + size] = source.medium.array[origin : origin + size]
    return expected
