"""A full pool of short chains, which return, and then a long one, which the policy thinks won't."""

import pytest

from kvcluster.store.eviction.policy import make_policy
from tests.builders import Clock
from tests.store.eviction.test_adaptive import teach
from tests.store.invariants import check_store
from tests.store.stores import PAGE_BYTES, chain, new_store, offload, save

LONG = chain("long", 16)


def full_store(num_pages=64, **options):
    policy = make_policy("adaptive", clock := Clock())
    teach([policy], clock, 4)
    store = new_store(num_pages, clock, policy, **options)
    for number in range(16):
        save(store, chain(f"short{number}:", 4))
    clock.now += 5
    return store, clock


def test_a_long_save_evicts_better_pages_only_for_a_sixteenth_of_the_pool():
    store, _ = full_store()
    assert save(store, LONG).num_pages == store.use()[0].num_evictions == 4
    check_store(store)


def test_a_save_that_is_cut_before_its_first_stop_evicts_nothing():
    store, _ = full_store()
    assert save(store, LONG, stops=[8, 16]).num_pages == store.use()[0].num_evictions == 0
    assert store.num_leases == 0


def test_a_declined_chain_is_recognised_when_it_comes_again():
    store, clock = full_store()
    save(store, LONG, stops=[16])
    clock.now += 20
    assert store.policy.rate(LONG[:8], 0).num_shared == 8


def test_pages_that_have_grown_old_or_spare_make_way():
    old, clock = full_store()
    clock.now += old.policy.max_penalty_s
    spare, _ = full_store()
    spare.spills.mark_spare([key for n in range(16) for key in chain(f"short{n}:", 4)])
    assert save(old, LONG).num_pages == save(spare, LONG).num_pages == 16


@pytest.mark.parametrize(
    "options", [{"num_pages": [64, 64]}, {"disk_bytes": 1 << 20}, {"tenant_share": 1.0}]
)
def test_nothing_is_declined_over_a_lower_tier_or_with_shares(options):
    store, _ = full_store(**options)
    assert save(store, LONG).num_pages == 16


def test_nothing_is_declined_while_a_peer_has_room_for_the_victims():
    store, clock = full_store()
    peer = new_store(64, clock)
    store.spills.hear({b"peer": peer.spills.gossip(5)})
    assert save(store, LONG).num_pages == 16


def test_a_penalty_keeps_no_page_out_of_a_full_host_tier():
    store, clock = full_store([64, 32])
    while offload(store, wanted_bytes=64 * PAGE_BYTES):
        pass
    clock.now += 5
    save(store, LONG)
    offload(store)
    assert all(store.has(LONG, 1))
