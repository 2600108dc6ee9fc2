"""Pins: their room, their end, and work that does not grow with the others."""

import sys

import pytest

from kvcluster.store.pins import Pins
from kvcluster.store.records import Origin
from kvcluster.store.sweeper import SLICE_PAGES
from tests.builders import Clock
from tests.store.invariants import check_store
from tests.store.stores import PAGE_BYTES, chain, invalidate, new_store, save

LENGTH, COUNT = 64, 200


def lines_run(call):
    """Counts the lines of Python that the call runs, which unlike its time is exact."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(clock):
    store = new_store(2 * LENGTH * COUNT, clock)
    for number in range(COUNT):
        save(store, chain(f"{number}-", LENGTH), Origin(b"", "old"))
    yield store
    check_store(store)


def pin(pins, number, ttl_s=10):
    assert all(pins.set(b"%d" % number, chain(f"{number}-", LENGTH), ttl_s))


def test_a_pin_and_a_heartbeat_cost_the_same_beside_many_pins_as_beside_one(store, clock):
    def heartbeat():
        return pins.expire(), pins.num_bytes, store.expire(), store.use(), store.disk_use()

    pin(pins := Pins(store, clock), 0)
    first = lines_run(lambda: pin(pins, 1)), lines_run(heartbeat)
    for number in range(2, COUNT - 1):
        pin(pins, number)
    last = lines_run(lambda: pin(pins, COUNT - 1)), lines_run(heartbeat)
    # The last pin also empties the order of eviction, which takes a line more.
    assert last[0] <= first[0] + 1
    assert last[1] <= first[1]
    assert (pins.num_bytes, store.use()[0].num_leases) == (COUNT * LENGTH * PAGE_BYTES, COUNT)


@pytest.mark.parametrize("end", ["time", "invalidation"])
def test_many_pins_that_end_together_are_let_go_in_slices(store, clock, end):
    pins = Pins(store, clock)
    for number in range(COUNT):
        pin(pins, number)
    if end == "time":
        clock.now = 10
    else:
        invalidate(store, weights="old")
    assert pins.get(b"0") is None
    has_more = True
    while has_more:
        before, has_more = pins.num_bytes, pins.expire()
        assert before - pins.num_bytes <= (SLICE_PAGES + LENGTH) * PAGE_BYTES
    assert (pins.num_bytes, store.num_leases, pins.names()) == (0, 0, [])


def test_a_shared_page_takes_room_once_and_until_its_last_pin_ends(clock):
    save(store := new_store(8, clock), keys := chain("a", 6))
    pins = Pins(store, clock)
    assert pins.set(b"short", keys[:2], 20) == [True] * 2
    assert pins.set(b"long", keys, 10) == [True] * 4 + [False] * 2
    assert pins.num_bytes == 4 * PAGE_BYTES
    clock.now = 10
    pins.expire()
    assert (pins.num_bytes, pins.names()) == (2 * PAGE_BYTES, [b"short"])
    assert pins.extend(b"short", keys[4:], 5) == [True] * 2
    assert pins.get(b"short") == ([*keys[:2], *keys[4:]], 15)


def test_a_pin_that_is_renewed_often_outlasts_its_first_time_and_leaves_little_behind(store, clock):
    pins = Pins(store, clock)
    for clock.now in range(300):
        pin(pins, 0, ttl_s=200)
    assert len(pins._ends) < 100
    clock.now = 498
    pins.expire()
    assert pins.get(b"0").expires_at == 499
