"""Races between a demotion and everything else, as sequences of events."""

import random

import pytest

from kvcluster.store.demotion import Demotions
from kvcluster.store.invalidation import Selector
from kvcluster.store.records import Origin
from kvcluster.store.store import EvictionRefusedError
from tests.builders import Clock
from tests.store.test_store import ORIGIN, chain, held, lease, new_store, save


@pytest.fixture
def tiers():
    pool, host = new_store(4, Clock()), new_store(8, Clock())
    yield pool, host, Demotions(pool, host)
    pool.check_invariants()
    host.check_invariants()


def demote_all(demotions):
    while demotions.begin(wanted_bytes=1000):
        assert demotions.end(copied=True)


def test_a_copy_leaves_its_pages_as_cold_as_they_were(tiers):
    pool, host, demotions = tiers
    old, new = chain("old", 2), chain("new", 2)
    save(pool, old), save(pool, new)
    assert demotions.begin().keys == old
    assert demotions.end(copied=True)
    pool.reserve(lease(), chain("next", 2), ORIGIN, spare=host)
    assert held(pool, old + new) == [False, False, True, True]
    assert (held(host, old), demotions.num_lost) == ([True, True], 0)


def test_a_careful_writer_is_refused_until_its_victims_are_below(tiers):
    pool, host, demotions = tiers
    save(pool, chain("a", 3))
    with pytest.raises(EvictionRefusedError) as refusal:
        pool.reserve(lease(), chain("b", 4), ORIGIN, spare=host)
    assert (len(pool), pool.num_leases) == (3, 0)
    demotions.begin(refusal.value.num_bytes), demotions.end(copied=True)
    assert len(pool.reserve(lease(), chain("b", 4), ORIGIN, spare=host)) == 4


@pytest.mark.parametrize("event", ["evict", "evict and save again", "invalidate", "fail"])
def test_a_copy_whose_source_went_is_discarded(tiers, event):
    pool, host, demotions = tiers
    keys = chain("a", 4)
    save(pool, keys)
    assert demotions.begin()
    if event.startswith("evict"):
        assert len(save(pool, chain("b", 4))) == 4
    if event.endswith("again"):
        save(pool, keys)
    if event == "invalidate":
        pool.invalidate(Selector())
    assert not demotions.end(copied=event != "fail")
    assert host.allocator.used_bytes == 0


def test_a_page_may_be_read_while_it_is_copied(tiers):
    pool, host, demotions = tiers
    keys, reading = chain("a", 4), lease()
    save(pool, keys)
    copying = demotions.begin().keys
    pool.pin(reading, keys, 1)
    assert demotions.end(copied=True)
    assert pool.release(reading)
    assert all(held(host, copying))


def test_pages_keep_their_own_origins_below(tiers):
    pool, host, demotions = tiers
    for name in "ab":
        pool.reserve(writing := lease(), chain(name, 2), Origin(b"namespace", weights=name))
        pool.commit(writing)
    demote_all(demotions)
    assert sorted(host.invalidate(Selector(weights="a"))) == chain("a", 2)


def test_a_transient_page_never_goes_down(tiers):
    pool, host, demotions = tiers
    keys, pulling = chain("a", 4), lease()
    pool.reserve(pulling, keys, ORIGIN)
    pool.fill(pulling, transient=keys[2:])
    demote_all(demotions)
    pool.release(pulling)
    demote_all(demotions)
    assert held(host, keys) == [True, True, False, False]


def test_no_tail_outlives_its_prefix_under_random_traffic(tiers):
    pool, host, demotions = tiers
    choices, chains = random.Random(0), [chain(name, 4) for name in "abcdef"]
    for _ in range(500):
        keys = choices.choice(chains)[: choices.randint(1, 4)]
        while True:
            try:
                pool.reserve(writing := lease(), keys, ORIGIN, spare=host)
                break
            except EvictionRefusedError as refusal:
                wanted_bytes = refusal.num_bytes
            assert demotions.begin(wanted_bytes)
            assert demotions.end(copied=True)
        pool.commit(writing)
        if choices.random() < 0.5 and demotions.begin():
            demotions.end(copied=True)
        for each in chains:
            present = [key in pool or key in host for key in each]
            assert present == sorted(present, reverse=True)
    assert host.num_evictions
    assert not demotions.num_lost
