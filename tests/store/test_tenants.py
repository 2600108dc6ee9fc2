"""`cache.tenant_share` in a store's tiers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcluster.store.records import Origin
from kvcluster.store.spilling import Spill
from tests.builders import Clock
from tests.store.invariants import check_store
from tests.store.stores import PAGE_BYTES, chain, lease, new_store, offload, save

PAGES = 40


def of(salt):
    return Origin(b"namespace", salt=salt.encode())


def flood(store, clock, salt, num_pages, length):
    for number in range(num_pages // length):
        clock.now += 1
        save(store, chain(f"{salt}-{number}-", length), of(salt))
        while store.num_tiers > 1 and offload(store):
            pass
        check_store(store)


def pages_of(store, salt, tier=0):
    return store.tenant_usage()[tier].bytes[salt.encode()] // PAGE_BYTES


@pytest.mark.parametrize("length", [1, 5, 25, PAGES, 3 * PAGES])
@pytest.mark.parametrize(("share", "kept"), [(0.5, 10), (None, 0)])
def test_a_flood_spares_a_tenant_within_its_share(length, share, kept):
    store = new_store(PAGES, clock := Clock(), tenant_share=share)
    save(store, idle := chain("idle", PAGES // 4), of("quiet"))
    flood(store, clock, "loud", 3 * PAGES, length)
    assert (sum(store.has(idle)), pages_of(store, "loud")) == (kept, PAGES - kept)


def test_the_share_holds_in_the_host_tier_too():
    store = new_store([8, PAGES], clock := Clock(), tenant_share=0.5)
    save(store, idle := chain("idle", PAGES // 4), of("quiet"))  # too long for the pool
    flood(store, clock, "loud", 3 * (8 + PAGES), 2)
    assert all(store.has(idle, tier=1))
    assert pages_of(store, "loud", tier=1) == PAGES - 10


@pytest.mark.parametrize("share", [0, 0.1, 0.5])
def test_a_tenant_that_is_alone_has_everything(share):
    store = new_store(PAGES, clock := Clock(), tenant_share=share)
    flood(store, clock, "alone", 2 * PAGES, 5)
    assert pages_of(store, "alone") == PAGES
    assert save(store, chain("whole", PAGES), of("alone")).num_pages == PAGES


def test_a_newcomer_takes_its_room_from_the_excess_and_then_from_the_coldest():
    store = new_store(PAGES, clock := Clock(), tenant_share=0.5)
    flood(store, clock, "cold", 10, 5)
    flood(store, clock, "large", 30, 5)
    flood(store, clock, "new", 10, 5)
    assert [pages_of(store, each) for each in ("cold", "large", "new")] == [10, 20, 10]
    save(store, chain("more", 30), of("new"))
    assert [pages_of(store, each) for each in ("cold", "large", "new")] == [0, 20, 20]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 5), st.integers(1, 50)), max_size=30)
)
def test_no_save_passes_its_share_at_the_expense_of_one_within_its_own(saves):
    store, limit = new_store(PAGES, clock := Clock(), tenant_share=0.3), 12
    for salt, name, length in saves:
        clock.now += 1
        before = {each: pages_of(store, each) for each in "abcd"}
        save(store, keys := chain(f"{salt}{name}-", length), of(salt))
        check_store(store)
        assert store.has(keys) == sorted(store.has(keys), reverse=True)
        if pages_of(store, salt) > limit:
            assert all(pages_of(store, e) >= min(n, limit) for e, n in before.items() if e != salt)


def test_tenants_that_come_and_go_leave_nothing_behind():
    store = new_store(PAGES, clock := Clock(), tenant_share=0.5)
    for number in range(1000):
        flood(store, clock, f"once-{number}", 2, 2)
    assert len(store.tenant_usage()[0].bytes) == PAGES // 2
    assert len(store._tiers[0].order._tenants) < 200


@pytest.mark.parametrize("idle_pages", [10, 18, 20])
def test_a_tenant_at_its_share_has_its_own_victims_offloaded(idle_pages):
    store = new_store([PAGES, 400], clock := Clock(), tenant_share=0.5)
    save(store, chain("idle", idle_pages), of("quiet"))
    flood(store, clock, "loud", 200, 5)
    assert all(all(store.has(chain(f"loud-{number}-", 5))) for number in range(40))


def test_offloads_end_when_a_tenant_has_little_room_below():
    store = new_store([20, 100], clock := Clock(), tenant_share=0.1)
    for number in range(12):
        flood(store, clock, f"t{number}", 9, 9)
    flood(store, clock, "last", 20, 5)
    assert not all(offload(store, wanted_bytes=20 * PAGE_BYTES) for _ in range(5))


def test_a_spill_displaces_the_warmer_pages_of_a_tenant_beyond_its_share():
    store = new_store(PAGES, clock := Clock(), tenant_share=0.5)
    flood(store, clock, "loud", PAGES, 5)
    keys = chain("loud-cold", 3) + chain("idle", 10)
    origins = [of("loud")] * 3 + [of("quiet")] * 10
    spill = Spill(peer=b"", keys=keys, origins=origins, priorities=[-1000.0] * 13)
    assert list(store.begin_spill(lease(), spill).locations) == list(range(3, 13))
