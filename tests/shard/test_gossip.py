"""A gossiper and a real store in a large fleet, with counts of what it touches."""

from types import SimpleNamespace

import pytest
from msgspec import msgpack

from kvcluster.shard.gossip import Gossiper
from kvcluster.store.eviction.policy import make_policy
from tests.builders import Clock
from tests.store.stores import chain, new_store, save


class Shards(dict):
    """Counts the passes over it."""

    num_passes = 0

    def __iter__(self):
        self.num_passes += 1
        return super().__iter__()


class Fleet:
    """Stands in for the gossiper's contents, directory and peers."""

    is_draining = False
    media = SimpleNamespace(num_tiers=1)

    def __init__(self, num_shards):
        self.shards = Shards({b"%04d" % n: b"%04d" % n for n in range(num_shards)})
        self.asked = []
        clock = Clock()
        self.store, self._peer = (
            new_store(32, clock, make_policy("adaptive", clock)) for _ in range(2)
        )
        save(self._peer, chain("theirs", 4))
        self.gossiper = Gossiper(b"0000", self, self, self, 1.0)

    def __enter__(self):
        return self.store

    def __exit__(self, *_):
        pass

    def note_filled(self, _):
        pass

    def members(self):
        return self

    last_known = refresh = members

    def prompt(self, peer):
        self.asked.append(peer)
        return SimpleNamespace(gossip=lambda: msgpack.encode(self._peer.spills.gossip(5)))


@pytest.mark.parametrize("num_shards", [64, 4096])
def test_work_and_memory_do_not_grow_with_the_fleet(num_shards):
    fleet = Fleet(num_shards)
    for _ in range(50):
        fleet.gossiper._listen()
    assert (len(fleet.asked), len(set(fleet.asked)), fleet.shards.num_passes) == (50 * 8, 32, 1)
    assert len(fleet.gossiper.latest) == len(fleet.store.spills._rooms) == 32
    assert not any(each.recent_saves for each in fleet.gossiper.latest.values())


def test_the_next_shard_takes_the_place_of_a_neighbour_that_has_gone():
    fleet = Fleet(64)
    for _ in range(4):
        fleet.gossiper._listen()
    fleet.shards = Shards({name: name for name in fleet.shards if name != b"0001"})
    for _ in range(4):
        fleet.gossiper._listen()
    assert sorted(fleet.gossiper.latest) == [b"%04d" % n for n in range(2, 34)]


def test_a_drain_looks_past_neighbours_that_leave_too():
    fleet = Fleet(4096)
    staying = fleet.gossiper.ask_all([b"%04d" % n for n in range(100)])
    assert list(staying) == fleet.asked == [b"%04d" % n for n in range(100, 132)]
