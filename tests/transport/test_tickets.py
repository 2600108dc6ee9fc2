"""A shard's `ReadLeases` keeps the contract of `Tickets`, as does the tests' stand-in for it."""

from types import SimpleNamespace

import pytest

from kvcluster.errors import TransferError
from kvcluster.memory.medium import Slots
from kvcluster.store.records import POOL
from tests.builders import BLOCK, TINY_PAGE_BYTES, checked_load, eventually, saved_prompt
from tests.in_process import InProcessCluster
from tests.transport.owners import SimpleTickets


@pytest.fixture(scope="module")
def shard(redis_server):
    """A shard with three pages, whose keys are taken from another shard's read of them."""
    with InProcessCluster(redis_server.url, cache={"pull": "always"}) as cluster:
        calls = {}
        cluster.before_peer_call = lambda method, *arguments: calls.setdefault(method, arguments)
        with cluster.attach("a", node=0) as a, cluster.attach("b", node=1) as b:
            request, kv = saved_prompt(a, 3)
            eventually(lambda: checked_load(b, request, kv) == 3 * BLOCK)
        eventually(lambda: not cluster.leases(0))
        owner = cluster.shards[0]
        yield SimpleNamespace(
            keys=calls["begin_read"][1],
            tickets=owner.peer_api.leases,
            pool=owner.contents.media[POOL],
            num_leases=lambda: cluster.leases(0),
        )


@pytest.fixture(params=["shard", "stand-in"])
def lease(request, shard):
    grant = shard.tickets.begin(shard.keys, [0, 1, 2], False)
    tickets = shard.tickets if request.param == "shard" else SimpleTickets()
    if tickets is not shard.tickets:
        tickets.grant(shard.keys, Slots(shard.pool, grant.offsets, TINY_PAGE_BYTES), grant.ticket)
    yield tickets, grant
    shard.tickets.end(grant.ticket)
    assert not shard.num_leases()


def test_a_range_has_the_pages_that_were_asked_for(shard, lease):
    tickets, grant = lease
    keys, slots = tickets.open_range(grant.ticket, [2, 0])
    assert keys == shard.keys[::-2]
    assert (slots.medium, slots.page_bytes) == (shard.pool, TINY_PAGE_BYTES)
    assert list(slots.offsets) == grant.offsets[::-2]


@pytest.mark.parametrize("pages", [[], [3], [-1], [0, 1], [2, 2]])
def test_a_range_of_other_pages_than_unread_ones_is_refused(lease, pages):
    tickets, grant = lease
    assert tickets.close_range(grant.ticket, [1])
    with pytest.raises(TransferError, match="refused"):
        tickets.open_range(grant.ticket, pages)
    assert tickets.close_range(grant.ticket, [0, 2])


def test_a_page_that_is_closed_twice_ends_the_lease(lease):
    tickets, grant = lease
    assert [tickets.close_range(grant.ticket, [page]) for page in (0, 0, 1)] == [True, False, False]


def test_a_lease_that_ends_during_a_range_does_not_validate_it(lease):
    tickets, grant = lease
    tickets.open_range(grant.ticket, [0])
    tickets.end(grant.ticket)
    assert not tickets.close_range(grant.ticket, [0])


def test_a_shard_keeps_the_lease_until_the_last_page_is_read(shard):
    ticket = shard.tickets.begin(shard.keys, [1, 2], False).ticket
    for page, num_leases in [(1, 1), (0, 0)]:
        assert shard.tickets.close_range(ticket, [page])
        assert shard.num_leases() == num_leases
