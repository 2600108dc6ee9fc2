import random
import tracemalloc

import pytest

from kvcluster.errors import ConfigError
from kvcluster.store.eviction.policy import make_policy
from tests.builders import Clock
from tests.store.invariants import check_store
from tests.store.stores import chain, held, new_store, save


def learning_store(num_pages, clock):
    return new_store(num_pages, clock, make_policy("adaptive", clock))


def teach(policies, clock, returning_length, name="", num_rounds=400, chunk=None):
    """Each second brings a short chain and a long one. One length returns, once, after 20 s."""
    for second in range(num_rounds):
        clock.now += 1
        for length in (4, 16):
            for end in range(chunk or length, length + 1, chunk or length):
                policies[0].saved(chain(f"{name}{second}/{length}:", end), 0)
        if second >= 20:
            policies[-1].saved(chain(f"{name}{second - 20}/{returning_length}:", 17), 0)
        recent_saves = [policy.recent_saves(5) for policy in policies]
        for policy in policies:
            policy.hear(recent_saves)


def penalty(policy, length):
    return policy.rate(chain("new", length), 0).penalties_s[-1]


@pytest.mark.parametrize(("returning", "other"), [(4, 16), (16, 4)])
def test_it_favours_whichever_kind_returns(returning, other):
    policy = make_policy("adaptive", clock := Clock())
    assert penalty(policy, returning) == penalty(policy, other) == 0
    teach([policy], clock, returning)
    assert penalty(policy, returning) < 20 < 200 < penalty(policy, other) <= policy.max_penalty_s


def test_a_shard_learns_from_reuse_that_only_its_peer_saw():
    clock = Clock()
    policies = [make_policy("adaptive", clock) for _ in range(2)]
    teach(policies, clock, 4)
    assert all(penalty(each, 4) < 20 < 200 < penalty(each, 16) for each in policies)


def test_it_forgets_traffic_that_has_ended():
    policy = make_policy("adaptive", clock := Clock())
    teach([policy], clock, 4)
    teach([policy], clock, 16, "later", num_rounds=2500)
    assert penalty(policy, 16) < 20 < 150 < penalty(policy, 4)


def test_a_prompt_that_is_saved_after_each_chunk_counts_once():
    policy = make_policy("adaptive", clock := Clock())
    teach([policy], clock, 4, chunk=2)
    assert penalty(policy, 4) < 20 < 200 < penalty(policy, 16)


def test_a_night_without_requests_leaves_the_penalties_as_they_were():
    policy = make_policy("adaptive", clock := Clock())
    teach([policy], clock, 4)
    before = penalty(policy, 16)
    clock.now += 8 * 3600
    for second in range(380, 400):
        policy.saved(chain(f"{second}/4:", 17), 0)
    teach([policy], clock, 4, "morning", num_rounds=100)
    assert penalty(policy, 16) == pytest.approx(before, rel=0.1)


@pytest.mark.parametrize("recent_saves", [b"", b"short", b"\xff" * 16, b"\xff" * (16 + 16 * 600)])
def test_unreadable_news_teaches_nothing(recent_saves):
    policy = make_policy("adaptive", Clock())
    policy.hear([recent_saves])
    assert policy.max_penalty_s == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_tail_seldom_outlives_its_prefix(seed):
    """It can where chains fork at a page that has no mark and was not held."""
    store, chance = learning_store(100, clock := Clock()), random.Random(seed)
    chains, num_bad_steps = [chain("root", 1)], 0
    for number in range(600):
        clock.now += chance.random()
        parent = chance.choice([chains[0], *chains[-30:]])[:30]
        chains.append(parent + chain(f"{number}:", chance.choice([1, 3, 12])))
        save(store, chains[-1])
        flags = (held(store, keys) for keys in chains[-30:])
        num_bad_steps += any(each != sorted(each, reverse=True) for each in flags)
    assert num_bad_steps <= 3
    assert store.policy.max_penalty_s > 0
    check_store(store)


def test_reading_one_prefix_again_and_again_takes_no_memory():
    store = new_store(64, Clock())
    save(store, chain("cold", 4))
    tracemalloc.start()
    for number in range(2000):
        save(store, chain("hot", 8) + chain(f"{number % 4}:", 1))
        store.drain_events()
    num_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert num_bytes < 50_000


def test_an_unknown_policy_is_named():
    with pytest.raises(ConfigError, match="adaptive or lru, not 'fifo'"):
        make_policy("fifo", Clock())
