"""Both ends of the TCP transport on loopback, without a shard."""

import socket
import time

import numpy as np
import pytest

from kvcluster.errors import TransferError
from kvcluster.memory.host import HostMemory
from kvcluster.protocol.peer import TICKET_BYTES
from kvcluster.rpc.sockets import Acceptor, receive_exactly
from kvcluster.store.records import POOL
from kvcluster.transport.interface import Transfer
from kvcluster.transport.tcp import stream
from kvcluster.transport.tcp.client import TcpTransport
from kvcluster.transport.tcp.server import TcpServer
from tests.copy.layouts import noise
from tests.transport.owners import SimpleTickets, after_copy, record_of, slots_at

TICKET = b"t" * TICKET_BYTES


def request(num_pages):
    """Returns the bytes that ask for the first pages of `TICKET`."""
    return stream.request_for(TICKET, range(num_pages))


class TcpPair:
    """An owner with scattered pages under `TICKET`, and a reader. Both close with `stack`."""

    def __init__(self, stack, page_bytes=1000, num_pages=3, timeout_s=60):
        self.theirs, self.ours = (HostMemory.allocate(2 * num_pages * page_bytes) for _ in "ab")
        self.theirs.array[:] = noise(self.theirs.num_bytes)
        numbers = range(2 * num_pages)
        self.source = slots_at(self.theirs, numbers[::2], page_bytes)
        self.destination = slots_at(self.ours, numbers[::-2], page_bytes)
        self.keys = [b"key %d" % number for number in range(num_pages)]
        self.tickets = SimpleTickets()
        self.tickets.grant(self.keys, self.source, TICKET)
        self.server = TcpServer("127.0.0.1", self.tickets, timeout_s)
        stack.callback(self.server.close)
        self.transport = TcpTransport()
        stack.callback(self.transport.close)
        self._stack = stack
        self._expected = after_copy(self.source, self.destination)

    def read(self, address=None, ticket=TICKET, keys=None, pages=None, timeout_s=60):
        """Reads the pages at these positions, or all of them."""
        pages = list(range(len(self.keys)) if pages is None else pages)
        targets = [self.destination.offsets[page] for page in pages]
        transfer = Transfer(
            owner=record_of(tcp_address=address or self.server.address),
            peer=None,
            ticket=ticket,
            pages=pages,
            keys=keys or [self.keys[page] for page in pages],
            tier=POOL,
            offsets=[self.source.offsets[page] for page in pages],
            destination=self.destination._replace(offsets=targets),
            deadline=time.monotonic() + timeout_s,
        )
        assert self.transport.read(transfer)

    def failure(self, *arguments, **options):
        """Returns the reason for which `read` fails."""
        with pytest.raises(TransferError) as caught:
            self.read(*arguments, **options)
        return caught.value.reason

    def arrived(self):
        """True if the reader's memory holds every page and nothing else."""
        return np.array_equal(self.ours.array, self._expected)

    def proxy(self, relay):
        """Returns an address at which `relay(reader's socket, owner's whole reply)` answers."""

        def handle(reader):
            head = receive_exactly(reader, stream.REQUEST.size)
            *_, count = stream.REQUEST.unpack(head)
            with socket.create_connection(self.server.address) as owner:
                owner.sendall(head + receive_exactly(reader, 4 * count))
                owner.shutdown(socket.SHUT_WR)
                relay(reader, bytearray().join(iter(lambda: owner.recv(1 << 16), b"")))

        listener = socket.create_server(("127.0.0.1", 0))
        self._stack.callback(Acceptor(listener, handle).close)
        return listener.getsockname()
