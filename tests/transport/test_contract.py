"""The contract in kvcluster/transport/interface.py, for every transport."""

import contextlib
import dataclasses
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvcluster.errors import PoolError, TransferError, UnavailableError
from kvcluster.memory.mapping import MediaConnection, export_media
from kvcluster.store.records import POOL
from kvcluster.transport.interface import MAX_RANGE_PAGES, Transfer
from kvcluster.transport.mapped import MappedTransport
from kvcluster.transport.tcp.client import TcpTransport
from kvcluster.transport.tcp.server import TcpServer
from tests.builders import eventually
from tests.transport.owners import SimpleTickets, after_copy, page_contents, record_of, slots_at
from tests.transport.simulated_nccl import HOST, PAGE, noisy_media

each_tier = pytest.mark.parametrize("tier", [POOL, HOST], ids=["from pool", "from host"])
each_medium = pytest.mark.parametrize("medium", [POOL, HOST], ids=["to gpu", "to host"])


class Ends:
    """An owner and a reader. Each subclass sets `owner`, `tickets` and `transport`."""

    peer = None

    def __init__(self):
        self.theirs, self.ours = noisy_media(1 << 17, 0), noisy_media(1 << 17, 1)

    def lease(self, slots=(0, 1, 5), into=(8, 9, 2), tier=POOL, medium=POOL, page_bytes=PAGE):
        """Returns the source, and a transfer of all of it under a new ticket."""
        source = slots_at(self.theirs[tier], slots, page_bytes)
        keys = [b"key %d" % slot for slot in slots]
        return source, Transfer(
            owner=self.owner,
            peer=self.peer,
            ticket=self.tickets.grant(keys, source),
            pages=list(range(len(keys))),
            keys=keys,
            tier=tier,
            offsets=source.offsets,
            destination=slots_at(self.ours[medium], into, page_bytes),
            deadline=time.monotonic() + 60,
        )

    def joins(self, tier=POOL, medium=POOL, **placement):
        elsewhere = dataclasses.replace(self.owner.placement, **placement)
        owner = dataclasses.replace(self.owner, placement=elsewhere)
        return self.transport.joins(owner, self.peer, tier, self.ours[medium])

    def read(self, transfer):
        """Tries again for as long as the transport is not ready, or is busy."""
        eventually(lambda: self.joins(transfer.tier) and self.transport.read(transfer))


class MappedEnds(Ends):
    def __init__(self, stack, world):
        super().__init__()
        self.owner, self.tickets = record_of(socket=uuid.uuid4().hex), SimpleTickets()
        self._stack = stack
        self.start_owner(self.owner.incarnation)
        self.transport = MappedTransport(
            self.owner.placement, uuid.uuid4().hex, SimpleTickets(), 60
        )
        stack.callback(self.transport.close)

    def start_owner(self, incarnation):
        name, self.exits = self.owner.socket, []
        running = self._stack.enter_context(contextlib.ExitStack())
        running.callback(
            export_media(name, self.theirs, None, incarnation, self.exits.append).close
        )
        running.callback(MappedTransport(self.owner.placement, name, self.tickets, 60).close)
        self.kill_owner = running.close


class TcpEnds(Ends):
    def __init__(self, stack, world):
        super().__init__()
        self.tickets, self.transport = SimpleTickets(), TcpTransport()
        server = TcpServer("127.0.0.1", self.tickets, 60)
        self.owner, self.kill_owner = record_of(tcp_address=server.address), server.close
        stack.callback(server.close)
        stack.callback(self.transport.close)


class NcclEnds(Ends):
    def __init__(self, stack, world):
        super().__init__()
        reader, self.peer = world.shard(), world.shard()
        self.owner, self.tickets = self.peer.record, self.peer.tickets
        self.transport, self.kill_owner = reader.transport, self.peer.die
        reader.link_to(self.peer)
        self.tickets.ended.clear()


@pytest.fixture(params=[MappedEnds, TcpEnds, NcclEnds], ids=["mapped", "tcp", "nccl"])
def ends(request, stack, world):
    return request.param(stack, world)


def part(transfer, pages):
    """Returns the range of these positions."""
    targets = [transfer.destination.offsets[page] for page in pages]
    return dataclasses.replace(
        transfer,
        pages=pages,
        keys=[transfer.keys[page] for page in pages],
        offsets=[transfer.offsets[page] for page in pages],
        destination=transfer.destination._replace(offsets=targets),
    )


SHAPES = {
    "one byte": (1, [3], [5]),
    "joined": (PAGE, range(2, 15), range(7, 20)),
    "scattered": (PAGE, range(0, 26, 2), range(20, 7, -1)),
    "joined at one end or the other": (
        33,
        [0, 1, 2, 9, 10, 11, 12, 4, 20, 21],
        [*range(30, 35), 1, 2, 3, 4, 7],
    ),
    "large": (30_001, [3, 0, 1], [1, 2, 0]),
    "the most pages": (8, range(0, 2 * MAX_RANGE_PAGES, 2), range(MAX_RANGE_PAGES, 0, -1)),
}


@each_tier
@each_medium
@pytest.mark.parametrize("shape", SHAPES)
def test_pages_arrive_exactly_and_nothing_else_is_written(ends, tier, medium, shape):
    page_bytes, slots, into = SHAPES[shape]
    source, transfer = ends.lease(slots, into, tier, medium, page_bytes)
    expected = {each: each.array.copy() for each in [*ends.theirs.values(), *ends.ours.values()]}
    expected[ends.ours[medium]] = after_copy(source, transfer.destination)
    assert ends.joins(tier, medium)
    assert ends.transport.read(transfer)
    assert all(np.array_equal(each.array, held) for each, held in expected.items())
    assert ends.tickets.ended == [transfer.ticket]


@each_tier
def test_one_ticket_serves_ranges_in_any_order_until_its_last_page(ends, tier):
    source, transfer = ends.lease(range(9), range(20, 11, -1), tier)
    expected = after_copy(source, transfer.destination)
    for pages in ([4, 5, 6, 7, 8], [2, 0], [1, 3]):
        assert not ends.tickets.ended
        assert ends.transport.read(part(transfer, pages))
    assert np.array_equal(ends.ours[POOL].array, expected)
    assert ends.tickets.ended == [transfer.ticket]


@each_tier
@each_medium
def test_a_lease_that_is_lost_during_the_read_fails_it(ends, tier, medium):
    ends.tickets.is_held = False
    with pytest.raises(TransferError) as caught:
        ends.transport.read(ends.lease(tier=tier, medium=medium)[1])
    assert caught.value.reason == "lease"


@pytest.mark.parametrize("fault", ["unknown", "ended", "already read"])
def test_a_refused_ticket_fails_only_its_own_read(ends, fault):
    _, transfer = ends.lease()
    if fault == "unknown":
        transfer = dataclasses.replace(transfer, ticket=bytes(len(transfer.ticket)))
    elif fault == "ended":
        ends.tickets.end(transfer.ticket)
    else:
        assert ends.transport.read(part(transfer, [1]))
    with pytest.raises(TransferError):
        ends.transport.read(transfer)

    source, transfer = ends.lease([3, 4], [20, 21])
    ends.read(transfer)
    assert page_contents(transfer.destination) == page_contents(source)


@pytest.mark.parametrize("has_read", [False, True], ids=["at first", "after a read"])
def test_a_dead_owner_fails_the_read(ends, has_read):
    if has_read:
        assert ends.transport.read(ends.lease()[1])
    _, transfer = ends.lease()
    ends.kill_owner()
    with pytest.raises((TransferError, UnavailableError)):
        ends.transport.read(transfer)


def test_concurrent_reads_of_equal_size_never_swap(ends):
    def read_often(number):
        choices, into = random.Random(number), range(6 * number, 6 * number + 6)
        for _ in range(25):
            tiers = choices.choices([POOL, HOST], k=2)
            source, transfer = ends.lease(choices.sample(range(100), 6), into, *tiers)
            ends.read(transfer)
            assert page_contents(transfer.destination) == page_contents(source)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(read_often, range(4)))


def test_the_ranges_of_one_ticket_may_be_read_at_once(ends):
    source, transfer = ends.lease(range(40), range(80, 0, -2), HOST)
    expected = after_copy(source, transfer.destination)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(ends.read, [part(transfer, [*range(n, 40, 8)]) for n in range(8)]))
    assert np.array_equal(ends.ours[POOL].array, expected)
    assert ends.tickets.ended == [transfer.ticket]


@pytest.mark.parametrize("live", ["owner", "unknown", "nobody"])
def test_a_living_owner_is_read_again_after_any_tidying(ends, live):
    assert ends.transport.read(ends.lease()[1])
    ends.transport.tidy({"owner": [ends.owner.incarnation], "unknown": None, "nobody": []}[live])
    source, transfer = ends.lease([3, 4], [20, 21])
    if live == "nobody":
        ends.read(transfer)
    else:
        assert ends.joins()
        assert ends.transport.read(transfer)
    assert page_contents(transfer.destination) == page_contents(source)


@pytest.mark.parametrize(
    ("tier", "is_near", "gpu", "joined_by"),
    [
        (POOL, True, None, {"mapped", "tcp"}),
        (POOL, True, "GPU-9", {"tcp"}),  # the mapped transport's reader has no GPU
        (HOST, True, "GPU-9", {"mapped", "tcp"}),
        (POOL, False, None, {"tcp"}),
        (POOL, False, "GPU-9", {"nccl", "tcp"}),
        (HOST, False, "GPU-9", {"nccl", "tcp"}),
    ],
)
@each_medium
def test_each_says_what_it_joins(ends, medium, tier, is_near, gpu, joined_by):
    node_id = record_of(node=0 if is_near else 7).placement.node_id
    assert ends.joins(tier, medium, node_id=node_id, gpu=gpu) == (ends.transport.name in joined_by)


class TestMapped:
    @pytest.fixture
    def ends(self, stack, world):
        return MappedEnds(stack, world)

    def test_a_tier_that_cannot_be_mapped_is_left_to_another_transport(self, ends, monkeypatch):
        def refuse(*_, **__):
            raise PoolError("there is no peer access")

        assert ends.joins(HOST)
        monkeypatch.setattr(MediaConnection, "map", refuse)
        assert not ends.joins(POOL)
        assert not ends.transport.read(ends.lease()[1])
        assert not ends.tickets.ended
        assert ends.transport.read(ends.lease(tier=HOST)[1])

    def test_a_successor_validates_nothing_from_its_predecessors_memory(self, ends):
        assert ends.joins()
        _, transfer = ends.lease()
        ends.kill_owner()
        ends.tickets = SimpleTickets()
        ends.start_owner(b"successor")
        with pytest.raises(TransferError, match="lease"):
            ends.transport.read(transfer)
        eventually(lambda: ends.transport.tidy(None) or is_refused(ends))

    def test_tidying_lets_go_of_an_owner_that_has_left_the_registry(self, ends):
        assert ends.transport.read(ends.lease()[1])
        ends.transport.tidy([])
        assert len(eventually(lambda: ends.exits)) == 1


def is_refused(ends):
    try:
        ends.joins()
    except UnavailableError as error:
        return "has restarted" in str(error)
    return False
