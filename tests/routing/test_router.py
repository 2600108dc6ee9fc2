from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvcluster.routing.cost import Candidate, Candidates
from kvcluster.routing.recent import sample_blocks
from kvcluster.routing.router import Router
from kvcluster.routing.speeds import Speeds
from tests.builders import Clock

SPEEDS = Speeds(prefill_tokens_per_s=1000, link_bytes_per_s=4000, host_bytes_per_s=10_000)


def worker(name, bytes_per_token=1, **fields):
    return Candidate(name=name, speeds=SPEEDS, bytes_per_token=bytes_per_token, **fields)


def prompt(shared, own, num_shared=500, num_blocks=510):
    names = (f"{shared if n < num_shared else own}{n}".encode() for n in sample_blocks(num_blocks))
    return [(16 * (n + 1), name) for n, name in zip(sample_blocks(num_blocks), names, strict=True)]


def first(router, num_tokens, candidates, **options):
    return router.route(num_tokens, candidates, **options)[0].name


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def router(clock):
    return Router(clock)


def test_the_time_is_queue_and_transfer_and_prefill(router):
    held = worker("a", queued_tokens=500, cached_tokens=900, pool_tokens=100, host_tokens=400)
    (only,) = router.route(1000, [held])
    assert (only.local_tokens, only.pulled_tokens, only.computed_tokens) == (500, 400, 100)
    assert only.ttft_s == pytest.approx(0.5 + (0.04 + 0.1) + 0.1)
    (text,) = router.rank(1000, Candidates.of([replace(held, name="b")])).explanations()
    assert text == (
        "first token in 740 ms: 500 ms behind 500 queued tokens, "
        "140 ms to load 500 local tokens and 400 from peers or disks, 100 ms to compute 100"
    )


def test_pool_beats_host_beats_pull_until_the_queue_outweighs_it(router):
    def order(queued):
        candidates = [
            worker("far", cached_tokens=900),
            worker("host", cached_tokens=900, host_tokens=900),
            worker("pool", cached_tokens=900, pool_tokens=900, queued_tokens=queued),
        ]
        return [each.name for each in router.route(1000, candidates, record=False)]

    assert order(0) == ["pool", "host", "far"]
    assert order(100) == ["host", "pool", "far"]
    assert order(300) == ["host", "far", "pool"]


def test_the_engines_own_cache_costs_nothing_and_leads_among_equals(router):
    candidates = [
        worker("pool", cached_tokens=900, pool_tokens=900),
        worker("both", cached_tokens=900, host_tokens=900, engine_tokens=900),
        worker("part", cached_tokens=900, pool_tokens=100, host_tokens=400, engine_tokens=300),
        worker("only", engine_tokens=400),
    ]
    ranked = router.route(1000, candidates)
    assert [(e.name, e.local_tokens, e.pulled_tokens, e.transfer_s) for e in ranked] == [
        ("both", 900, 0, 0),
        ("pool", 900, 0, 0),
        ("part", 500, 400, pytest.approx(0.02 + 0.1)),
        ("only", 400, 0, 0),
    ]


def test_a_slow_link_is_not_counted_on(router):
    (only,) = router.route(1000, [worker("a", bytes_per_token=5, cached_tokens=900)])
    assert (only.pulled_tokens, only.transfer_s, only.prefill_s) == (0, 0, 1)


def test_a_burst_with_one_new_prefix_neither_scatters_nor_stampedes(router):
    def send(number):
        prefix = prompt("document", f"question {number}:")
        return first(router, 8200, [worker(name, prefix=prefix) for name in "abcdefgh"])

    assert len({send(number) for number in range(10)}) == 1
    assert 2 <= len(spread := Counter(send(number) for number in range(10, 60))) <= 5
    assert max(spread.values()) <= 30


def test_what_was_routed_is_forgotten_in_time(router, clock):
    candidates = [worker(name, prefix=prompt("a", "b")) for name in "ab"]
    router.route(8200, candidates)
    clock.now = 4
    assert {e.name: e.queued_tokens for e in router.route(8200, candidates, record=False)} == {
        "a": 4200,
        "b": 0,
    }
    clock.now = 60
    assert {(e.queued_tokens, e.local_tokens) for e in router.route(8200, candidates)} == {(0, 0)}


def test_a_new_load_replaces_what_was_routed_and_an_old_one_adds_to_it(router):
    loads = [900, 900, 1400]
    queued = [router.route(500, [worker("a", queued_tokens=n)])[0].queued_tokens for n in loads]
    assert queued == [900, 1400, 1400]


def test_idle_workers_take_turns(router, clock):
    names = []
    for clock.now in range(0, 600, 100):
        names.append(first(router, 10, [worker(name) for name in "abc"]))
    assert names == list("abcabc")


def test_many_threads_see_each_others_requests(router):
    candidates = [worker(name) for name in "abcd"]
    with ThreadPoolExecutor(8) as threads:
        names = threads.map(lambda _: first(router, 1000, candidates), range(400))
    assert Counter(names) == dict.fromkeys("abcd", 100)


def test_no_candidate_is_no_route(router):
    assert router.route(10, []) == []
