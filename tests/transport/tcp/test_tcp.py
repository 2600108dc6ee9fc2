"""What is particular to TCP. The rest is in the contract that all transports keep."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcluster.errors import TransferError
from kvcluster.protocol.peer import TICKET_BYTES
from kvcluster.transport.tcp import client, stream
from tests.builders import eventually
from tests.transport.tcp_pair import TICKET, TcpPair, request


@pytest.fixture
def pair(stack):
    return TcpPair(stack)


@pytest.fixture
def connections(monkeypatch):
    """Every connection that is made during the test."""
    made, connect = [], socket.create_connection

    def recorded(*arguments):
        made.append(connect(*arguments))
        return made[-1]

    monkeypatch.setattr(socket, "create_connection", recorded)
    return made


@pytest.mark.parametrize(("page_bytes", "num_pages"), [(1, 1), (33, 2500), (3 << 20, 3)])
def test_pages_arrive_exactly_and_nothing_else_is_written(stack, page_bytes, num_pages):
    pair = TcpPair(stack, page_bytes, num_pages)
    pair.read()
    assert pair.arrived()
    assert pair.tickets.ended == [TICKET]


def test_a_reply_may_come_in_fragments(pair):
    pair.read(pair.proxy(lambda reader, reply: [reader.sendall(bytes([b])) for b in reply]))
    assert pair.arrived()


@pytest.mark.parametrize(
    ("position", "reason"),
    [(0, "ticket"), (1, "checksum"), (3000, "checksum"), (-2, "checksum"), (-1, "lease")],
)
def test_a_flipped_bit_fails_the_pull(pair, position, reason):
    def flip(reader, reply):
        reply[position] ^= 1
        reader.sendall(reply)

    assert pair.failure(pair.proxy(flip)) == reason


def test_intact_pages_of_other_keys_fail(pair):
    assert pair.failure(keys=pair.keys[::-1]) == "checksum"


def test_an_unknown_ticket_gets_no_byte(pair):
    assert pair.failure(ticket=b"u" * TICKET_BYTES) == "ticket"
    assert not pair.ours.array.any()


@pytest.mark.parametrize("num_bytes", [0, 1500, -1])
def test_an_owner_that_dies_fails_the_pull(pair, num_bytes):
    assert pair.failure(pair.proxy(lambda p, reply: p.sendall(reply[:num_bytes]))) == "broken"


def test_an_owner_that_stalls_times_out(pair):
    def stall(reader, reply):
        reader.sendall(reply[:1500])
        reader.recv(1)

    assert pair.failure(pair.proxy(stall), timeout_s=0.2) == "timeout"


def test_an_owner_that_has_gone_fails_the_pull(pair):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert pair.failure(deaf.getsockname()) == "broken"


@pytest.mark.parametrize("dies", [True, False])
def test_a_reader_that_dies_or_stalls_gives_up_its_lease(stack, dies):
    pair = TcpPair(stack, 4 << 20, 4, timeout_s=0.2)
    with socket.create_connection(pair.server.address) as reader:
        reader.sendall(request(4))
        if dies:
            reader.close()
        assert eventually(lambda: pair.tickets.ended) == [TICKET]


@pytest.mark.parametrize(
    "garbage",
    [
        b"",
        b"KVC",
        b"KVC9" + request(3)[4:],
        b"\xff" * 26,
        request(0),
        request(4),
        request(3)[:-1],
    ],
)
def test_garbage_gets_no_page_and_harms_no_one(pair, garbage):
    with socket.create_connection(pair.server.address) as stranger:
        stranger.sendall(garbage)
        pair.read()
        with contextlib.suppress(OSError):
            stranger.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionResetError):  # the owner left some garbage unread
            assert stranger.recv(100) in (b"", b"\0")
    assert pair.arrived()


def test_one_connection_serves_range_after_range(pair, connections):
    for page in (2, 0, 1):
        pair.read(pages=[page])
    assert pair.arrived()
    assert len(connections) == 1


def test_a_connection_on_which_a_read_failed_is_not_used_again(pair, connections):
    assert pair.failure(pages=[0], keys=[b"other"]) == "checksum"
    pair.read(pages=[1])
    assert [each.fileno() < 0 for each in connections] == [True, False]


def test_a_connection_serves_only_its_own_owner(stack, pair, connections):
    other = TcpPair(stack)
    pair.read(pages=[0])
    pair.read(other.server.address)
    assert (pair.tickets.ended, other.tickets.ended) == ([], [TICKET])
    assert len(connections) == 2


def test_a_connection_that_the_owner_may_have_closed_is_not_used(pair, connections, monkeypatch):
    monkeypatch.setattr(stream, "IDLE_S", 0)
    for page in range(3):
        pair.read(pages=[page])
    assert pair.arrived()
    assert [each.fileno() for each in connections] == [-1, -1, -1]


def test_the_owner_closes_a_connection_that_stays_idle(pair, monkeypatch):
    monkeypatch.setattr(stream, "IDLE_S", 0.01)
    with socket.create_connection(pair.server.address, 60) as reader:
        reader.sendall(request(1))
        reply = b"".join(iter(lambda: reader.recv(1 << 16), b""))
    assert len(reply) == 1 + 1000 + 8 + 1
    assert not pair.tickets.ended


def test_ranges_run_side_by_side_and_few_connections_are_kept(pair, connections, monkeypatch):
    all_reading, readable = threading.Barrier(3, timeout=60), pair.theirs.readable
    monkeypatch.setattr(pair.theirs, "readable", lambda at: (all_reading.wait(), readable(at))[1])
    monkeypatch.setattr(client, "_MAX_IDLE", 2)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda page: pair.read(pages=[page]), range(3)))
    assert pair.arrived()
    assert pair.tickets.ended == [TICKET]
    assert sorted(each.fileno() < 0 for each in connections) == [False, False, True]
    pair.transport.close()
    assert [each.fileno() for each in connections] == [-1, -1, -1]


@pytest.mark.parametrize("error", [OSError("a bad sector"), TransferError("a torn record")])
def test_a_medium_that_fails_ends_the_lease_and_the_read(pair, monkeypatch, error):
    def fail(extents):
        raise error

    monkeypatch.setattr(pair.theirs, "readable", fail)
    assert pair.failure() == "broken"
    assert pair.tickets.ended == [TICKET]
