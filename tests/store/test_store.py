import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvcluster.pool.allocator import Allocator
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.specs import MHASpec
from kvcluster.store.records import LeaseId, Origin
from kvcluster.store.store import Store
from tests.builders import Clock

ORIGIN = Origin(b"namespace")
numbers = itertools.count()


def new_store(num_pages, clock):
    spec = MHASpec(name="full", layers=1, heads=1, head_dim=1, v_head_dim=1, dtype="float16")
    return Store(Allocator(PoolGeometry.single_band(spec, 4 * (num_pages + 1), 1)), clock)


def chain(name, length):
    return [f"\0{name}{block}".encode() for block in range(length)]


def lease(owner=b"engine"):
    return LeaseId(owner, next(numbers))


def save(store, keys):
    writing = lease()
    offsets = store.reserve(writing, keys, ORIGIN)
    store.commit(writing)
    return offsets


def held(store, keys):
    return [key in store for key in keys]


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(clock):
    store = new_store(4, clock)
    yield store
    store.check_invariants()


def test_a_page_is_readable_only_once_committed(store):
    writing = lease()
    offsets = store.reserve(writing, chain("a", 2), ORIGIN)
    assert store.pin(lease(), chain("a", 2), 10) == [None, None]
    assert store.commit(writing)
    assert store.pin(lease(), chain("a", 3), 10) == [offsets[0], offsets[1], None]


def test_an_abandoned_write_frees_its_slots_and_cannot_commit_late(store):
    writing = lease()
    store.reserve(writing, chain("a", 4), ORIGIN)
    store.release(writing)
    assert not store.commit(writing)
    assert (len(store), store.allocator.used_bytes) == (0, 0)


def test_tails_go_before_their_prefixes(store):
    save(store, chain("a", 4))
    save(store, chain("b", 2))
    assert held(store, chain("a", 4)) == [True, True, False, False]


def test_a_chain_longer_than_the_pool_keeps_its_head(store):
    save(store, chain("a", 2))
    assert list(save(store, chain("a", 9))) == [2, 3]
    assert held(store, chain("a", 5)) == [True] * 4 + [False]


def test_reserve_fails_rather_than_evict_a_leased_page(store):
    save(store, chain("a", 4))
    store.pin(lease(), chain("a", 4), 10)
    assert save(store, chain("b", 1)) == {}


def test_a_read_that_outlasts_its_lease_is_invalid(store, clock):
    save(store, chain("a", 4))
    reading = lease()
    store.pin(reading, chain("a", 4), 10)
    clock.now = 11
    assert store.expire() == 1
    assert len(save(store, chain("b", 4))) == 4
    assert not store.release(reading)


def test_only_its_exit_frees_a_silent_writers_slots(store, clock):
    store.reserve(lease(b"silent"), chain("a", 4), ORIGIN)
    clock.now = 1e9
    assert store.expire() == 0
    store.owner_exited(b"silent", grace_s=1)
    assert store.expire() == 0
    clock.now += 1
    assert store.expire() == 1
    assert len(save(store, chain("b", 4))) == 4


def test_an_owners_report_frees_only_what_it_has_let_go(store):
    for number, owner in enumerate([b"a", b"a", b"b", b"a"]):
        store.reserve(LeaseId(owner, number), chain(number, 1), ORIGIN)
    store.keep_only(b"a", held={1}, next_number=3)
    assert [store.release(LeaseId(o, n)) for n, o in enumerate([b"a", b"a", b"b", b"a"])] == [
        False,
        True,
        True,
        True,
    ]


def test_two_writers_of_one_chain_leave_one_copy(store):
    first, second = lease(), lease()
    offsets = store.reserve(first, chain("a", 2), ORIGIN)
    store.reserve(second, chain("a", 2), ORIGIN)
    store.commit(first)
    store.commit(second)
    assert store.pin(lease(), chain("a", 2), 10) == list(offsets.values())
    assert store.allocator.used_bytes == 8


class Traffic(RuleBasedStateMachine):
    """Each slot is stamped with the key last written to it."""

    chains = st.builds(chain, st.sampled_from("abc"), st.integers(1, 6))

    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.store = new_store(8, self.clock)
        self.memory, self.open, self.published = {}, [], set()

    @rule(keys=chains, even_if_present=st.booleans())
    def start_write(self, keys, even_if_present):
        writing = lease()
        offsets = self.store.reserve(writing, keys, ORIGIN, even_if_present=even_if_present)
        stamps = {offset: keys[position] for position, offset in offsets.items()}
        self.memory |= stamps
        self.open.append((writing, stamps))

    @rule(keys=chains)
    def start_read(self, keys):
        reading = lease()
        offsets = self.store.pin(reading, keys, 2)
        self.open.append((reading, {o: k for o, k in zip(offsets, keys, strict=True) if o}))

    @precondition(lambda self: self.open)
    @rule(choice=st.integers(0, 99), commit=st.booleans())
    def finish(self, choice, commit):
        lease_id, stamps = self.open.pop(choice % len(self.open))
        if (self.store.commit if commit else self.store.release)(lease_id):
            assert {offset: self.memory[offset] for offset in stamps} == stamps

    @rule()
    def wait(self):
        self.clock.now += 1
        self.store.expire()

    @rule()
    def publish(self):
        for key, present in self.store.drain_changes().items():
            (self.published.add if present else self.published.remove)(key)
        assert self.published == set(self.store.drain_changes(everything=True))

    @invariant()
    def sound(self):
        self.store.check_invariants()


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=60, stateful_step_count=60)
