"""What one tensor-parallel size saved, another loads, on real shards of different nodes."""

from dataclasses import replace

import pytest
import torch

from kvcluster import LayerGroup, PagedKV, Rank, StateTensor
from kvcluster.client.adapters import ClusterControls
from kvcluster.model.groups import OpaquePage
from tests.builders import BLOCK, eventually, fresh_request, full, mla, model_with, windowed
from tests.in_process import starting
from tests.slicing import share_of, whole_kv

TOKENS = 3 * BLOCK
# As in Mamba-2, whose convolution has x for each head, and then B and C for each group.
_STATES = (
    StateTensor(role="conv", shape=(24, 3), dtype="bfloat16", parts=((4, 4), (2, 2), (2, 2))),
    StateTensor(role="temporal", shape=(4, 4, 2), dtype="float32", parts=((4, 1),)),
)
MODELS = {
    "grouped_query": model_with(full(0, 1, heads=8)),
    "fewer_heads_than_ranks": model_with(full(0, 1, heads=2)),
    "mla": model_with(mla(0, 1)),
    "window": model_with(full(0, heads=4), windowed(1, window=3 * BLOCK)),
    "hybrid": model_with(
        mla(0), full(1, heads=4), LayerGroup(kind="state", layers=(2, 3), states=_STATES)
    ),
}


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield start


@pytest.fixture(scope="module")
def shards(redis_server):
    with starting(redis_server.url) as start:
        yield start(nodes=4, host_bytes=1 << 20, cache={"pull": "always"})


def engine(shards, name, model, first_node=0, **sizes):
    return [
        (
            rank,
            shards.attach(
                name, node=(first_node + rank.number) % len(shards.shards), model=model, rank=rank
            ),
        )
        for rank in Rank(**sizes).all_ranks()
    ]


def save(ranks, model, num_tokens=TOKENS, request=None, seed=0):
    request, whole = request or fresh_request(TOKENS + 1), whole_kv(model, num_tokens, seed)
    for rank, worker in ranks:
        assert worker.save(request, share_of(whole, model, rank), tokens=num_tokens) == num_tokens
    return request, whole


def assert_equal(kv, expected):
    for got, wanted in zip(kv, expected, strict=True):
        for one, other in zip(got, wanted, strict=True):
            assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


@pytest.mark.parametrize(
    ("saved_at", "loaded_at"), [(1, 2), (1, 4), (2, 1), (4, 1), (2, 4), (4, 2)]
)
@pytest.mark.parametrize("name", MODELS)
def test_every_rank_gets_its_exact_bytes(shards, name, saved_at, loaded_at):
    model = MODELS[name]
    savers, loaders = (
        engine(shards, "a", model, tp=saved_at),
        engine(shards, "b", model, 1, tp=loaded_at),
    )
    request, whole = save(savers, model)
    assert shards.lookup(request, worker="b").tokens == TOKENS
    for by_layer in (False, True):
        for rank, worker in loaders:
            kv = worker.empty_kv(TOKENS)
            with worker.hold(request) as hit:
                assert hit.tokens == TOKENS
                assert hit.read_layers(kv).wait(model.num_layers - 1) if by_layer else hit.read(kv)
            assert_equal(kv, share_of(whole, model, rank))
    for _, worker in (*savers, *loaders):
        worker.close()


def test_the_longer_hit_is_taken_and_a_tie_goes_to_the_engines_own(start):
    shards, model = start(), MODELS["grouped_query"]
    wide, narrow = engine(shards, "wide", model, tp=1), engine(shards, "narrow", model, tp=2)
    request, theirs = save(wide, model)
    rank, worker = narrow[1]
    for num_tokens in (BLOCK, TOKENS):
        _, ours = save(narrow, model, num_tokens, request, seed=1)
        kv = worker.empty_kv(TOKENS)
        assert worker.load(request, kv) == TOKENS
        expected = share_of(theirs, model, rank)
        if num_tokens == TOKENS:  # its first block is still the one that it saved before
            kv, expected = (
                [[t[BLOCK:] for t in layer] for layer in each]
                for each in (kv, share_of(ours, model, rank))
            )
        assert_equal(kv, expected)


def test_a_scheduler_routes_prefetches_and_pins_across_sizes(start):
    shards, model = start(nodes=3, cache={"pull": "always"}), MODELS["grouped_query"]
    ((_, saver),) = savers = engine(shards, "gone", model, tp=1)
    request, _ = save(savers, model)
    saver.close()
    loaders = engine(shards, "b", model, 1, tp=2)
    (route,) = shards.route(request)
    assert (route.local_tokens, route.pulled_tokens) == (0, TOKENS)
    assert shards.pin(request, 60) == TOKENS
    assert shards.prefetch(request, "b")
    eventually(lambda: shards.tiers(1)[0].num_pages == shards.tiers(2)[0].num_pages == 3)
    with loaders[0][1].hold(request) as hit:
        assert (hit.tokens, hit.pulled_bytes) == (TOKENS, {})


def opaque(tp, *, is_split):
    page = OpaquePage(layout="mine", shape=(3, 64 // tp), sub_blocks=2, is_split=is_split)
    return model_with(LayerGroup(kind="full", layers=(0,), kv_heads=tp, opaque=page))


def test_an_engines_own_pages_are_resliced_if_it_names_their_head_axis(start):
    shards, request = start(), fresh_request(TOKENS + 1)
    whole, ids = torch.randint(256, (6, 3, 64), dtype=torch.uint8), list(range(6))
    saver = shards.attach("a", node=0, model=opaque(1, is_split=True))
    assert saver.save(request, PagedKV([(whole,)], ids)) == TOKENS
    for rank, worker in engine(shards, "b", opaque(2, is_split=True), tp=2):
        loaded = torch.zeros(6, 3, 32, dtype=torch.uint8)
        assert worker.load(request, PagedKV([(loaded,)], ids)) == TOKENS
        assert torch.equal(loaded, whole.chunk(2, -1)[rank.tp_rank])


def explain(shards, request):
    assert shards.lookup(request, worker="b").tokens == 0
    eventually(lambda: any(each.stored for each in ClusterControls(shards).live_shards()))
    explanation = ClusterControls(shards).explainer().explain(request, "b")
    assert explanation.reason == "other_engine"
    return explanation.detail


def test_pages_with_no_known_head_axis_miss_and_explain_says_so(start):
    shards, request = start(), fresh_request(TOKENS + 1)
    saver = shards.attach("a", node=0, model=opaque(1, is_split=False))
    saver.save(request, PagedKV([(torch.ones(6, 3, 64, dtype=torch.uint8),)], range(6)))
    (_, worker), _ = engine(shards, "b", opaque(2, is_split=False), tp=2)
    with worker.hold(request) as hit:
        assert hit.tokens == 0
    assert "head axis is unknown" in explain(shards, request)


@pytest.mark.parametrize(
    ("cache", "sizes", "cause"),
    [
        ({"share_across_tp": False}, {"tp": 2}, "share_across_tp is off"),
        ({}, {"pp": 2}, "pipeline"),
    ],
)
def test_other_misses_are_explained(start, cache, sizes, cause):
    shards, model = start(cache=cache), MODELS["grouped_query"]
    request, _ = save(engine(shards, "a", model, tp=1), model)
    (_, worker), _ = engine(shards, "b", model, **sizes)
    assert worker.load(request, worker.empty_kv(TOKENS)) == 0
    assert cause in explain(shards, request)


def test_other_weights_are_not_resliced(start):
    shards, model = start(), MODELS["grouped_query"]
    request, _ = save(engine(shards, "a", model, tp=1), model)
    (_, worker), _ = engine(shards, "b", replace(model, weights="v2"), tp=2)
    assert worker.load(request, worker.empty_kv(TOKENS)) == 0


def test_a_pin_holds_where_two_sizes_have_the_same_first_slice(start):
    shards, model = start(nodes=3), MODELS["hybrid"]
    request, _ = save(engine(shards, "a", model, tp=1), model)
    engine(shards, "b", model, 1, tp=2)
    assert shards.pin(request, 60) == TOKENS
    assert shards.leases(0) == 1


def test_a_worker_that_never_pulls_is_routed_by_its_own_pages(start):
    shards, model = start(nodes=3, cache={"pull": "never"}), MODELS["grouped_query"]
    request, _ = save(engine(shards, "a", model, tp=1), model)
    save(engine(shards, "b", model, 1, tp=2), model, BLOCK, request)
    assert shards.route(request, candidates=["b"])[0].local_tokens == BLOCK
