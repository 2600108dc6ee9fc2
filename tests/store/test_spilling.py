"""Two stores acting as one, as sequences of events."""

import random
from itertools import compress

import pytest

from kvcluster.store import spilling
from kvcluster.store.invalidation import Selector
from kvcluster.store.records import Origin
from kvcluster.store.reserving import WouldLosePagesError
from tests.builders import Clock
from tests.store.invariants import check_store
from tests.store.stores import ORIGIN, PAGE_BYTES, chain, held, lease, new_store, save


class Pair:
    def __init__(self, num_pages=32):
        self.clock = Clock()
        self.own, self.peer = (new_store(num_pages, self.clock) for _ in range(2))
        self.spills, self.theirs = self.own.spills, self.peer.spills

    def fill(self, store, name, num_chains):
        chains = [chain(f"{name}{n}:", 4) for n in range(num_chains)]
        for keys in chains:
            self.clock.now += 1
            save(store, keys)
        return chains

    def beat(self):
        own, theirs = self.spills.gossip(5), self.theirs.gossip(5)
        self.spills.hear({b"peer": theirs}), self.theirs.hear({b"own": own})

    def deliver(self, spill):
        self.peer.begin_spill(taking := lease(), spill)
        self.peer.commit(taking), self.peer.release(taking)
        self.spills.mark_spare(list(compress(spill.keys, self.peer.has(spill.keys))))


@pytest.fixture
def pair():
    pair = Pair()
    yield pair
    check_store(pair.own), check_store(pair.peer)


def test_a_shard_with_room_spills_nothing(pair):
    pair.fill(pair.own, "a", 6)
    pair.beat()
    assert pair.spills.plan() is None


def test_the_next_victims_go_to_a_peer_with_room_and_are_then_spare(pair):
    chains = pair.fill(pair.own, "a", 8)
    pair.beat()
    spill = pair.spills.plan()
    assert (spill.peer, spill.keys, spill.priorities) == (b"peer", chains[0], [-7] * 4)
    pair.deliver(spill)
    assert pair.spills.plan() is None
    pair.fill(pair.own, "b", 1)
    assert all(all(pair.own.has(keys)) or all(pair.peer.has(keys)) for keys in chains)


def test_equally_busy_shards_spill_nothing(pair):
    for turn in range(40):
        pair.fill(pair.own, f"a{turn}", 1), pair.fill(pair.peer, f"b{turn}", 1)
        pair.beat()
        assert turn < 8 or pair.spills.plan() is pair.theirs.plan() is None


def test_a_spill_displaces_colder_pages_and_keeps_its_age(pair):
    stale = pair.fill(pair.peer, "stale", 8)
    for turn in range(40):
        pair.fill(pair.own, f"a{turn}", 1)
        pair.beat()
    pair.deliver(spill := pair.spills.plan())
    assert held(pair.peer, stale[0] + spill.keys) == [False] * 4 + [True] * 4
    (page,) = (p for p in pair.peer._tiers[0].coldest() if p.key == spill.keys[0])
    assert page.due_at == pair.clock.now - 7


def test_a_peer_that_filled_since_its_report_keeps_its_warmer_pages(pair):
    chains = pair.fill(pair.own, "a", 8)
    pair.beat()
    pair.fill(pair.peer, "b", 8)
    pair.deliver(pair.spills.plan())
    assert (any(held(pair.peer, chains[0])), pair.own.use()[0].spare_bytes) == (False, 0)


def test_a_report_heard_twice_offers_its_room_once(pair):
    pair.fill(pair.own, "a", 8)
    report = pair.theirs.gossip(5)
    for _ in range(8):
        pair.spills.hear({b"peer": report})
        assert pair.spills.plan()
    pair.spills.hear({b"peer": report})
    assert pair.spills.plan() is None


@pytest.mark.parametrize(
    ("pulled_at", "is_kept"), [([9], False), ([9, 12], True), ([9, 40], False)]
)
def test_a_pulled_prefix_goes_first_unless_it_is_hot(pair, pulled_at, is_kept):
    newest = pair.fill(pair.own, "a", 8)[-1]
    for pair.clock.now in pulled_at:
        pair.spills.kept_by_peer(newest)
    pair.fill(pair.own, "b", 1)
    assert held(pair.own, newest) == [is_kept] * 4


def test_a_spare_copy_that_is_saved_again_is_kept(pair):
    newest = pair.fill(pair.own, "a", 8)[-1]
    pair.spills.kept_by_peer(newest)
    save(pair.own, newest)
    pair.fill(pair.own, "b", 1)
    assert all(held(pair.own, newest))


def test_a_drain_is_planned_in_bounded_steps_and_sends_no_spare_copy(pair, monkeypatch):
    monkeypatch.setattr("kvcluster.store.spilling._BATCH_PAGES", 2)
    chains = pair.fill(pair.own, "a", 3)
    pair.spills.mark_spare(chains[1])
    pair.beat()
    pages = [page for _, some in pair.spills.unleased_slices() for page in some]
    batches = [spill.keys for spill in pair.spills.plan_drain(pages)]
    assert max(map(len, batches)) == 2
    assert [key for batch in batches for key in batch] == chains[0] + chains[2]


@pytest.mark.parametrize("seed", range(5))
def test_any_sequence_keeps_the_invariants(pair, seed):
    chance, reading = random.Random(seed), lease()
    for _ in range(400):
        keys = chain(f"{chance.randrange(12)}:", chance.randint(1, 9))
        pair.clock.now += chance.random()
        match chance.randrange(6):
            case 0:
                pair.beat()
            case 1:
                pair.spills.kept_by_peer(keys)
            case 2:
                pair.own.begin_read(reading, keys, 10)
            case 3 if spill := pair.spills.plan():
                pair.deliver(spill)
            case _:
                save(pair.own, keys)
        check_store(pair.own), check_store(pair.peer)


def test_a_writer_is_held_back_only_while_a_peer_has_free_room(pair):
    chains = pair.fill(pair.own, "a", 8)
    pair.beat()
    with pytest.raises(WouldLosePagesError) as refusal:
        pair.own.begin_save(lease(), chain("b", 4), ORIGIN, protected=[0])
    pair.deliver(pair.spills.plan(refusal.value.num_bytes))
    assert held(pair.peer, chains[0] + chains[1]) == [True] * 8  # a quarter of the tier
    pair.fill(pair.peer, "c", 8)
    pair.beat()
    assert len(pair.own.begin_save(lease(), chain("b", 16), ORIGIN, protected=[0]).locations) == 16


def test_a_drain_lists_no_void_page():
    """A peer takes nothing of a batch of those, and would then be sent no more."""
    store = new_store(8, Clock())
    save(store, kept := chain("a", 2)), save(store, chain("b", 2), Origin(b"namespace", "old"))
    store.sweeper.invalidate(Selector(weights="old"))
    assert [page.key for _, some in store.spills.unleased_slices() for page in some] == kept


def test_gossip_does_not_walk_through_many_spare_pages(monkeypatch):
    monkeypatch.setattr(spilling, "_MAX_SPARE_PAGES", 16)
    store = new_store(64, Clock())
    for number in range(64):
        save(store, keys := chain(f"{number}-", 1))
        store.spills.mark_spare(keys)
    walked, cold_runs = [], store._tiers[0].cold_runs
    monkeypatch.setattr(
        store._tiers[0], "cold_runs", lambda: (walked.append(run) or run for run in cold_runs())
    )
    assert store.spills.gossip(1).room_bytes == 63 * PAGE_BYTES
    assert len(walked) <= 16
