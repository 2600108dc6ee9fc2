"""A shard with more peers than `max_nccl_links` keeps its links for the busiest of them."""

import pytest

from kvcluster.transport.nccl.traffic import MIN_GAIN_BYTES, Traffic
from tests.builders import Clock, eventually
from tests.transport.simulated_nccl import wait_for_invitations

BUSY = 4 * MIN_GAIN_BYTES


def shards(world, count, **options):
    return [world.shard(rejoin_s=0, **options) for _ in range(count)]


def read(reader, owner, num_bytes):
    """Tries one range by NCCL, and counts so many bytes as read by any transport.

    Returns whether NCCL carried the range, once any join that it began has ended.
    """
    by_nccl = reader.pull(owner)
    wait_for_invitations()
    reader.transport.note_read(owner.record, num_bytes)
    for links in (reader.links, owner.links):
        eventually(lambda links=links: links._lane.claim(b"test", 0, 60))
        links.unclaim(b"test")
    return by_nccl


@pytest.fixture(params=["the hub reads", "the hub is read"])
def exchange(request):
    """A function of the hub, a peer and a number of bytes."""
    if request.param == "the hub reads":
        return read
    return lambda hub, peer, num_bytes: read(peer, hub, num_bytes)


def test_the_busiest_peers_have_the_links_though_others_came_first(world, exchange):
    (hub,), early, busy = shards(world, 1), shards(world, 4), shards(world, 3)
    loads = dict.fromkeys(early + busy, BUSY) | dict.fromkeys(early[:2] + early[3:], 1000)
    for peer in early:
        assert [exchange(hub, peer, loads[peer]) for _ in range(2)] == [False, True]
    for _ in range(4):
        linked = [peer for peer in loads if exchange(hub, peer, loads[peer])]
        assert hub.links.num_links == 4
    assert linked == [early[2], *busy]
    assert hub.count("nccl_joins") == 7
    assert sum(not end.aborted for end in hub.device.ends) == 4


def test_equally_busy_peers_do_not_take_the_link_from_each_other(world, exchange):
    (hub,), peers = shards(world, 1, max_links=1), shards(world, 2)
    for _ in range(30):
        world.clock.now += 10
        for peer in peers:
            exchange(hub, peer, BUSY)
    assert hub.count("nccl_joins") == 1


def test_a_peer_that_was_busy_long_ago_gives_way_and_can_earn_its_link_again(world, exchange):
    (hub,), (first, second) = shards(world, 1, max_links=1), shards(world, 2)
    for _ in range(3):
        exchange(hub, first, 100 * BUSY)
    assert not any(exchange(hub, second, BUSY) for _ in range(3))

    for winner, loser in [(second, first), (first, second)]:
        world.clock.now += 3600
        assert [exchange(hub, winner, BUSY) for _ in range(4)][-1]
        assert not any(exchange(hub, loser, 1000) for _ in range(3))
    assert hub.count("nccl_joins") == 3


def test_a_little_traffic_does_not_take_even_an_idle_link(world, exchange):
    (hub,), (idle, quiet) = shards(world, 1, max_links=1), shards(world, 2)
    exchange(hub, idle, 0)
    assert not any(exchange(hub, quiet, MIN_GAIN_BYTES // 8) for _ in range(6))
    assert exchange(hub, idle, 0)


def test_the_other_end_of_a_dropped_link_posts_nothing_and_frees_it(world):
    (hub,), (dropped, busy) = shards(world, 1, max_links=1), shards(world, 2)
    read(hub, dropped, 1000)
    assert [read(hub, busy, BUSY) for _ in range(3)] == [False, False, True]
    assert dropped.links.num_links == 1

    assert not read(dropped, hub, 1000)
    assert not dropped.device.posts
    assert dropped.device.ends[0].aborted
    assert dropped.links.num_links == 0


def test_a_link_is_not_dropped_for_a_peer_that_refuses(world):
    (reader, owner), (ours, theirs) = shards(world, 2, max_links=1), shards(world, 2)
    read(reader, ours, 1000)
    read(owner, theirs, 100 * BUSY)
    assert not any(read(reader, owner, BUSY) for _ in range(3))
    assert "join" in owner.calls
    assert read(reader, ours, 1000)
    assert reader.count("nccl_joins") == 1


def test_traffic_halves_every_minute_and_is_forgotten_with_its_peer():
    clock = Clock()
    traffic = Traffic(clock)
    traffic.add(b"a", 800)
    traffic.add(b"b", 800)
    clock.now += 120
    traffic.add(b"a", 100)
    traffic.raise_to(b"a", 250)
    traffic.raise_to(b"b", 250)
    assert list(map(traffic.recent_bytes, [b"a", b"b", b"c"])) == [300, 250, 0]
    traffic.keep_only([b"b"])
    assert list(map(traffic.recent_bytes, [b"a", b"b"])) == [0, 250]
