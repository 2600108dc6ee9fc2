import contextlib
import socket
import time

import numpy as np
import pytest

from kvcluster.errors import TransferError
from kvcluster.rpc.sockets import Acceptor, receive_exactly
from kvcluster.transfer import tcp
from kvcluster.transfer.extents import Extent
from kvcluster.transfer.host_memory import HostMemory
from tests.builders import eventually
from tests.transfer.layouts import noise

TICKET = b"t" * tcp.TICKET_BYTES
REQUEST_BYTES = 24


class Loan:
    """An owner's pages under one ticket, and the pool of the shard that pulls them."""

    def __init__(self, stack, page_bytes=1000, num_pages=3, timeout_s=60):
        self.stack = stack
        self.theirs, self.ours = (HostMemory.allocate(2 * num_pages * page_bytes) for _ in "ab")
        self.theirs.array[:] = noise(self.theirs.num_bytes)
        slots = [Extent(n * page_bytes, page_bytes) for n in range(2 * num_pages)]
        self.source, self.destination = slots[::2], slots[::-2]
        self.keys = [b"key %d" % n for n in range(num_pages)]
        self.tickets, self.settled, self.held = {TICKET}, [], True
        self.server = tcp.TcpServer("127.0.0.1", self.theirs, self, timeout_s)
        stack.callback(self.server.close)

    def redeem(self, ticket, num_pages):
        if ticket not in self.tickets:
            return None
        self.tickets.remove(ticket)
        return self.keys[:num_pages], self.source[:num_pages]

    def settle(self, ticket):
        self.settled.append(ticket)
        return self.held

    def pull(self, address=None, ticket=TICKET, keys=None, timeout_s=60):
        address, deadline = address or self.server.address, time.monotonic() + timeout_s
        tcp.pull(address, ticket, keys or self.keys, self.ours, self.destination, deadline)

    def failure(self, *arguments, **options):
        with pytest.raises(TransferError) as caught:
            self.pull(*arguments, **options)
        return caught.value.reason

    def arrived(self):
        expected = np.zeros_like(self.ours.array)
        for (origin, size), (target, _) in zip(self.source, self.destination, strict=True):
            expected[target : target + size] = self.theirs.array[origin : origin + size]
        return np.array_equal(self.ours.array, expected)

    def proxy(self, relay):
        """An address at which `relay(puller's socket, owner's whole reply)` answers."""

        def handle(puller):
            with socket.create_connection(self.server.address) as owner:
                owner.sendall(receive_exactly(puller, REQUEST_BYTES))
                relay(puller, bytearray().join(iter(lambda: owner.recv(1 << 16), b"")))

        listener = socket.create_server(("127.0.0.1", 0))
        self.stack.callback(Acceptor(listener, handle).close)
        return listener.getsockname()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def loan(stack):
    return Loan(stack)


@pytest.mark.parametrize(("page_bytes", "num_pages"), [(1, 1), (33, 2500), (3 << 20, 3)])
def test_pages_arrive_exactly_and_nothing_else_is_written(stack, page_bytes, num_pages):
    loan = Loan(stack, page_bytes, num_pages)
    loan.pull()
    assert loan.arrived()
    assert loan.settled == [TICKET]


def test_a_reply_may_come_in_fragments(loan):
    loan.pull(loan.proxy(lambda puller, reply: [puller.sendall(bytes([b])) for b in reply]))
    assert loan.arrived()


@pytest.mark.parametrize(
    ("position", "reason"),
    [(0, "ticket"), (1, "checksum"), (3000, "checksum"), (-2, "checksum"), (-1, "lease")],
)
def test_a_flipped_bit_fails_the_pull(loan, position, reason):
    def flip(puller, reply):
        reply[position] ^= 1
        puller.sendall(reply)

    assert loan.failure(loan.proxy(flip)) == reason


def test_intact_pages_of_other_keys_fail(loan):
    assert loan.failure(keys=loan.keys[::-1]) == "checksum"


def test_a_ticket_serves_once(loan):
    loan.pull()
    assert loan.failure() == "ticket"


def test_an_unknown_ticket_gets_no_byte(loan):
    assert loan.failure(ticket=b"u" * tcp.TICKET_BYTES) == "ticket"
    assert not loan.ours.array.any()


def test_a_lease_lost_during_the_pull_fails_it(loan):
    loan.held = False
    assert loan.failure() == "lease"


@pytest.mark.parametrize("num_bytes", [0, 1500, -1])
def test_an_owner_that_dies_fails_the_pull(loan, num_bytes):
    assert loan.failure(loan.proxy(lambda p, reply: p.sendall(reply[:num_bytes]))) == "broken"


def test_an_owner_that_stalls_times_out(loan):
    def stall(puller, reply):
        puller.sendall(reply[:1500])
        puller.recv(1)

    assert loan.failure(loan.proxy(stall), timeout_s=0.2) == "timeout"


def test_an_owner_that_has_gone_fails_the_pull(loan):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert loan.failure(deaf.getsockname()) == "broken"


@pytest.mark.parametrize("dies", [True, False])
def test_a_puller_that_dies_or_stalls_gives_up_its_lease(stack, dies):
    loan = Loan(stack, 4 << 20, 4, timeout_s=0.2)
    with socket.create_connection(loan.server.address) as puller:
        puller.sendall(b"KVC1" + TICKET + (4).to_bytes(4, "little"))
        if dies:
            puller.close()
        assert eventually(lambda: loan.settled) == [TICKET]


@pytest.mark.parametrize("garbage", [b"", b"KVC", b"KVC9" + TICKET + b"\3\0\0\0", b"\xff" * 24])
def test_garbage_gets_no_page_and_harms_no_one(loan, garbage):
    with socket.create_connection(loan.server.address) as stranger:
        stranger.sendall(garbage)
        loan.pull()
        stranger.shutdown(socket.SHUT_WR)
        assert stranger.recv(100) in (b"", b"\0")
    assert loan.arrived()
