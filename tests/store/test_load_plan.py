"""A load's races with its holders, as sequences of events."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvcluster.store.hits import longest_hit
from kvcluster.store.load_plan import Confirm, Fetch, LoadPlan, ranges_of
from kvcluster.store.records import Location, Range


def plan_of(num_blocks, tails=(None,), num_own=1, here=(), **holders):
    """`here` and each holder list page numbers."""
    pages = range(num_blocks * len(tails))
    plan = LoadPlan([b"%d" % page for page in pages], tails, num_own)
    plan.see_here([page in here for page in pages])
    for name, listed in holders.items():
        for page in listed:
            plan.add_holder(name.encode(), [page // len(tails)], page % len(tails))
    return plan


def step_of(plan):
    return plan.next_step(plan.hit(), lambda counts: max(counts, key=counts.get))


def shown(step):
    return type(step), step.holder, step.pages.tolist()


def test_only_what_is_not_here_is_fetched_from_the_holder_with_most():
    plan = plan_of(6, here=[0, 1], a=range(4), b=range(6))
    step = step_of(plan)
    assert shown(step) == (Fetch, b"b", [2, 3, 4, 5])
    plan.answered(step, [True] * 4)
    assert (step_of(plan), plan.hit()) == (None, 6)


def test_a_stale_hint_sends_the_rest_to_another_holder_or_shortens_the_hit():
    plan = plan_of(6, a=range(6), b=range(4))
    plan.answered(step_of(plan), [True, True, False, False, False, True])
    step = step_of(plan)
    assert shown(step) == (Fetch, b"b", [2, 3])
    plan.answered(step, [True, True])
    assert (step_of(plan), plan.hit()) == (None, 4)


def test_other_ranks_pages_are_confirmed_before_ours_are_fetched():
    plan = plan_of(3, (None, None), ours=[0, 2, 4], theirs=[1, 3, 5])
    step = step_of(plan)
    assert shown(step) == (Confirm, b"theirs", [1, 3, 5])
    plan.answered(step, [True, True, False])
    assert shown(step_of(plan)) == (Fetch, b"ours", [0, 2])


def test_a_missing_state_moves_the_hit_back_to_an_earlier_one():
    plan = plan_of(4, (None, 1), num_own=2, a=[0, 2, 3, 4, 6, 7])
    step = step_of(plan)
    assert shown(step) == (Fetch, b"a", [0, 2, 4, 6, 7])
    plan.answered(step, [True, True, True, True, False])
    assert (plan.hit(), shown(step_of(plan))) == (2, (Fetch, b"a", [3]))


def test_pages_lost_in_mid_stream_come_from_another_holder():
    plan = plan_of(4, a=range(4), b=range(1, 4))
    plan.answered(step_of(plan), [True] * 4)
    plan.lost(np.array([2, 3])), plan.failed(b"a")
    assert (plan.hit(), shown(step_of(plan))) == (4, (Fetch, b"b", [2, 3]))
    plan.failed(b"b")
    assert plan.hit() == 2


def test_the_index_is_asked_from_the_first_block_that_is_not_here():
    assert plan_of(100).blocks_to_probe() == range(100)
    assert not plan_of(3, here=range(3)).blocks_to_probe()
    assert plan_of(4, here=[0, 2]).blocks_to_probe() == range(1, 4)


def test_ranges_group_pages_by_tier_and_slice():
    places = [Location(0, 8), Location(0, 64), Location(1, 16), Location(0, 24)]
    assert ranges_of(np.array([0, 1, 2, 4]), 2, places) == [
        Range(0, 0, [0, 2], [8, 24]),
        Range(0, 1, [0], [64]),
        Range(1, 0, [1], [16]),
    ]


pages = st.sets(st.integers(0, 17), min_size=6)


@given(here=pages, listed=st.lists(pages, max_size=3), gone=st.sets(st.integers(0, 17), max_size=4))
def test_the_hit_is_the_longest_that_the_holders_really_have(here, listed, gone):
    tails, holders = (None, 2, 1), {f"h{number}": each for number, each in enumerate(listed)}
    plan, secured = plan_of(6, tails, 2, here, **holders), set()
    while step := step_of(plan):
        has = [page not in gone for page in step.pages.tolist()]
        secured.update(step.pages[has].tolist())
        plan.answered(step, has)
    real = here | (set().union(*listed) - gone)
    table = [[3 * block + number in real for block in range(6)] for number in range(3)]
    assert plan.hit() == longest_hit(table, tails, 6)
    assert set(plan.own_pages(plan.hit()).tolist()) <= here | secured
