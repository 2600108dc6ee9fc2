"""Models with several layer groups, through the driver API."""

import dataclasses

import pytest
import torch

from kvcluster import PagedKV, Rank, Request
from kvcluster.errors import MismatchError
from kvcluster.model.groups import LayerGroup, OpaquePage
from tests.builders import (
    eventually,
    fresh_request,
    full,
    kv_bytes,
    mla,
    model_with,
    random_kv,
    recurrent,
    windowed,
)
from tests.in_process import InProcessCluster

MODELS = {
    "full+window": (full(0, 2), windowed(1, 3)),
    "full+state": (full(1), recurrent(0, 3)),
    "mla+state": (mla(0), recurrent(1, 2)),
    "full+window+state": (full(0), windowed(1), recurrent(2)),
    "all, two in one layer": (full(0), windowed(1), mla(2), recurrent(0, 3)),
    "state alone": (recurrent(0, 1),),
}
WINDOW_TAIL = 48  # the three blocks that cover a window of 40


@pytest.fixture
def start(redis_server):
    running = []

    def start(*groups, dtype="bfloat16", **options):
        running.append(
            InProcessCluster(redis_server.url, model=model_with(*groups, dtype=dtype), **options)
        )
        return running[-1]

    yield start
    for each in running:
        each.close()


def needed_bytes(model, kv):
    """All that resuming at the end of `kv` needs of it."""
    windows = {n for group in model.groups if group.kind == "window" for n in group.layers}
    return kv_bytes(
        [[t[-WINDOW_TAIL:] if n in windows else t for t in layer] for n, layer in enumerate(kv)],
        None,
    )


def resume(worker, request, **options):
    with worker.hold(request, **options) as hit:
        kv = hit.empty_kv()
        return hit.read(kv), needed_bytes(worker.model, kv)


def save_at(worker, request, num_tokens):
    kv = random_kv(worker, num_tokens, seed=num_tokens)
    assert worker.save(request, kv, tokens=num_tokens) == num_tokens
    return num_tokens, needed_bytes(worker.model, kv)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)
def test_every_group_resumes_exactly_on_another_node(start, groups, dtype):
    shards, request = start(*groups, dtype=dtype), fresh_request(200)
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    saved = save_at(a, request, 192)
    assert shards.lookup(request).tokens == 192
    assert resume(a, request) == resume(b, request) == saved


def test_states_and_tails_are_kept_only_at_boundaries(start):
    shards, request = start(*MODELS["full+window+state"], boundary_interval=128), fresh_request(300)
    a = shards.attach("a", node=0)
    with a.hold(request) as hit:
        assert hit.boundaries == [128, 256, 288]
    for boundary in hit.boundaries:
        save_at(a, request, boundary)
    assert shards.shards[0].describe().stats.pages == 18 + (3 + 5) + 3
    assert [resume(a, request, max_tokens=n)[0] for n in (127, 255, 287, 300)] == [0, 128, 256, 288]


def test_where_prompts_branch_becomes_a_boundary(start):
    shards, first = start(*MODELS["full+state"]), fresh_request(200)
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    save_at(a, first, 192)
    second, third = (Request([*first.tokens[:100], *[n] * 50], salt=first.salt) for n in (1, 2))
    with b.hold(second) as hit:
        assert (hit.tokens, hit.boundaries, hit.pulled_bytes) == (0, [96, 144], {})
    save_at(b, second, 96)
    assert shards.lookup(third).tokens == resume(a, third)[0] == 96


def test_one_state_only_at_2n_and_another_only_at_n_give_no_hit(start):
    shards, request = start(full(0), recurrent(1), recurrent(2)), fresh_request(65)
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    one = a.empty_kv(16)
    cache = [[torch.stack([tensor] * 4) for tensor in layer] for layer in one]
    a.save(request, PagedKV(cache, [[0, 1, 2, 3], [None, None, None, 0], [None, 0]]))
    assert shards.shards[0].describe().stats.pages == 6
    assert [shards.lookup(request).tokens, resume(a, request)[0], resume(b, request)[0]] == [0] * 3
    a.save(request, PagedKV(cache, [[0, 1], [None, 1], []]))
    assert [shards.lookup(request).tokens, resume(b, request)[0]] == [32, 32]


def test_a_state_taken_inside_a_block_is_not_stored(start):
    shards, request = start(*MODELS["full+state"]), fresh_request(70)
    a = shards.attach("a", node=0)
    assert a.save(request, random_kv(a, 70)) == resume(a, request)[0] == 0
    with pytest.raises(MismatchError, match="tokens="):
        a.save(request, random_kv(a, 32))


@pytest.mark.parametrize("other", [full(0), recurrent(0)], ids=["full", "state"])
def test_a_window_cropped_by_less_than_a_block_needs_tokens(start, other):
    a = start(other, windowed(1, window=65)).attach("a", node=0)
    kv = random_kv(a, 70)
    with pytest.raises(MismatchError, match="tokens="):
        a.save(fresh_request(70), [kv[0], [each[-64:] for each in kv[1]]])


def test_a_hybrid_at_tp_2_stores_mla_once_and_state_for_each_rank(start):
    shards, request = start(mla(0), recurrent(1), tensor_parallel=2), fresh_request(65)
    ranks = [shards.attach("a", node=r.number, rank=r) for r in Rank(tp=2).all_ranks()]
    latent = random_kv(ranks[0], 64)[0]
    kvs = [[latent, random_kv(rank, 64, seed + 1)[1]] for seed, rank in enumerate(ranks)]
    for rank, kv in zip(ranks, kvs, strict=True):
        rank.save(request, kv, tokens=64)
    assert [resume(rank, request) for rank in ranks] == [(64, kv_bytes(kv, None)) for kv in kvs]
    eventually(lambda: [shard["pages"] for shard in shards.status()["shards"]] == [3, 3])


def test_bytes_stay_exact_while_bands_trade_room(start):
    shards = start(*MODELS["all, two in one layer"], pool_bytes=96 << 10)
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    for length in [16] * 40 + [480, 320, 480] + [32, 16] * 20:
        request = fresh_request(length + 1)
        saved = save_at(a, request, length)
        assert resume(b, request) == resume(a, request) == saved
    assert shards.counters(0)["evictions"] > 100


def test_an_engines_opaque_pages_store_and_move(start):
    group = LayerGroup(
        kind="full", layers=(0, 1), opaque=OpaquePage(layout="packed", shape=(2, 77))
    )
    shards, request = start(group), fresh_request(33)
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    ours, theirs = torch.randint(256, (2, 2, 2, 5, 77), dtype=torch.uint8).transpose(2, 3)
    assert a.save(request, PagedKV([[layer] for layer in ours], [4, 1])) == 32
    assert b.load(request, PagedKV([[layer] for layer in theirs], [0, 3])) == 32
    assert torch.equal(theirs[:, [0, 3]], ours[:, [4, 1]])
    other = dataclasses.replace(group, opaque=OpaquePage(layout="other", shape=(2, 77)))
    c = shards.attach("c", node=0, model=model_with(other))
    assert c.load(request, PagedKV([[layer] for layer in theirs], [0, 3])) == 0


def test_a_page_of_sub_blocks_is_saved_whole_and_loaded_as_far_as_the_engine_has_room(start):
    page = OpaquePage(layout="short", shape=(40,), sub_blocks=2)
    shards = start(LayerGroup(kind="window", window=25, layers=(0, 1), opaque=page))
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    ours, theirs = torch.randint(256, (2, 2, 8, 1, 40), dtype=torch.uint8).unbind()
    request, before = fresh_request(49), theirs.clone()

    def kv(layers, ids):
        return PagedKV([[layer[:, 0]] for layer in layers], ids)

    assert a.save(request, kv(ours, [None, None, None, 5, 2, 7])) == 0
    assert a.save(request, kv(ours, [None, None, 1, 5, 2, 7])) == 48
    assert b.load(request, kv(theirs, [None, None, None, 0, 6, 3])) == 48
    before[:, [0, 6, 3]] = ours[:, [5, 2, 7]]
    assert torch.equal(theirs, before)


def test_chunked_attention_needs_only_the_blocks_of_its_last_chunk(start):
    page = OpaquePage(layout="chunked", shape=(8,))
    shards = start(
        LayerGroup(kind="full", layers=(0,), opaque=page),
        LayerGroup(kind="window", window=48, is_chunked=True, layers=(1,), opaque=page),
    )
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    ours, theirs = torch.randint(256, (2, 2, 1, 6, 8), dtype=torch.uint8)
    request, ids = fresh_request(81), [[0, 1, 2, 3, 4], [None, None, None, 3, 4]]
    assert a.save(request, PagedKV(ours, ids)) == 80
    assert b.load(request, PagedKV(theirs, ids)) == 80
    assert torch.equal(theirs[1, 0, 3:5], ours[1, 0, 3:5])
    shorter = [dataclasses.replace(request, tokens=request.tokens[:n]) for n in range(17, 82, 16)]
    assert [each.tokens for each in shards.lookup_many(shorter)] == [0, 0, 48, 64, 80]
