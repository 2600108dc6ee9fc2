import contextlib
import os
import socket
import struct
import threading
import time

import numpy as np
import pytest

from kvcluster.errors import TransferError
from kvcluster.memory.extents import Extent
from kvcluster.memory.host import HostMemory
from kvcluster.rpc.sockets import Acceptor, receive_exactly
from kvcluster.transport.tcp import server as tcp
from kvcluster.transport.tcp.stream import Cargo
from kvcluster.transport.tcp.wire import Wire
from tests.builders import eventually
from tests.copy.layouts import noise

TICKET = b"t" * tcp.TICKET_BYTES
REQUEST_BYTES = 26


def request(num_pages, stream=0, num_streams=1):
    return struct.pack("<4s16sIBB", b"KVC1", TICKET, num_pages, stream, num_streams)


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
        puller.sendall(request(4))
        if dies:
            puller.close()
        assert eventually(lambda: loan.settled) == [TICKET]


@pytest.mark.parametrize(
    "garbage",
    [
        b"",
        b"KVC",
        b"KVC9" + request(3)[4:],
        b"\xff" * 26,
        request(3, 1, 2),
        request(3, 0, 0),
        request(3, 0, 5),
    ],
)
def test_garbage_gets_no_page_and_harms_no_one(loan, garbage):
    with socket.create_connection(loan.server.address) as stranger:
        stranger.sendall(garbage)
        loan.pull()
        stranger.shutdown(socket.SHUT_WR)
        assert stranger.recv(100) in (b"", b"\0")
    assert loan.arrived()


class TestSeveralStreams:
    @pytest.fixture(autouse=True)
    def three_streams(self, monkeypatch):
        monkeypatch.setattr(tcp, "_STREAM_BYTES", 1)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))

    def before_reading(self, monkeypatch, loan, page, action):
        """With three equal pages, each stream has one."""
        readable = loan.theirs.readable

        def watched(pieces):
            if pieces == [loan.source[page]]:
                action()
            return readable(pieces)

        monkeypatch.setattr(loan.theirs, "readable", watched)

    @pytest.mark.parametrize(("page_bytes", "num_pages"), [(1, 4), (33, 2500), (3 << 20, 2)])
    def test_pages_arrive_exactly(self, stack, page_bytes, num_pages):
        loan = Loan(stack, page_bytes, num_pages)
        loan.pull()
        assert loan.arrived()
        assert loan.settled == [TICKET]

    def test_the_lease_outlasts_the_slowest(self, monkeypatch, loan):
        settled = []
        self.before_reading(
            monkeypatch, loan, 2, lambda: (time.sleep(0.1), settled.append(list(loan.settled)))
        )
        loan.pull()
        assert (settled, loan.settled) == ([[]], [TICKET])

    def test_one_that_outlasts_the_lease_fails_the_pull(self, monkeypatch, stack):
        loan, joined = Loan(stack, timeout_s=1), tcp.TcpServer._send

        def with_more_time(server, wire, cargo, stream):  # as one that joined late has
            wire.deadline += 60 * bool(stream)
            joined(server, wire, cargo, stream)

        monkeypatch.setattr(tcp.TcpServer, "_send", with_more_time)
        self.before_reading(monkeypatch, loan, 2, lambda: eventually(lambda: loan.settled))
        assert loan.failure() == "broken"

    def test_shares_that_change_streams_fail(self, monkeypatch, loan):
        send = Cargo.send
        monkeypatch.setattr(Cargo, "send", lambda cargo, n, *rest: send(cargo, 2 - n, *rest))
        assert loan.failure() == "checksum"

    @pytest.mark.parametrize("stream", range(3))
    def test_damage_on_any_fails_the_pull(self, monkeypatch, loan, stream):
        receive, offset = Wire.receive, loan.destination[stream].offset

        def damaging(wire, views):
            receive(wire, views)
            if np.shares_memory(np.asarray(views[0]), loan.ours.array[offset : offset + 1]):
                views[0][0] ^= 1

        monkeypatch.setattr(Wire, "receive", damaging)
        assert loan.failure() == "checksum"

    @pytest.mark.parametrize("stream", range(3))
    def test_one_that_breaks_ends_them_all(self, monkeypatch, loan, stream):
        self.before_reading(monkeypatch, loan, stream, lambda: os.close(-1))
        assert loan.failure() == "broken"
        assert not [each for each in threading.enumerate() if "kvcluster-stream" in each.name]
        assert eventually(lambda: loan.settled) == [TICKET]

    def test_each_joins_once_and_only_while_the_first_lasts(self, stack):
        loan = Loan(stack, timeout_s=2)

        def answer(stream):
            sock = stack.enter_context(socket.create_connection(loan.server.address))
            sock.sendall(request(3, stream, 3))
            return sock.recv(1)

        assert [answer(stream) for stream in (0, 1, 1, 0)] == [b"\1", b"\1", b"\0", b"\0"]
        assert eventually(lambda: loan.settled) == [TICKET]
        assert answer(2) == b"\0"
