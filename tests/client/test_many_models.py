"""Different models on the same shards."""

from dataclasses import replace

import pytest

from kvcluster import LayerGroup, ModelSpec, Request, StateTensor
from kvcluster.errors import ConfigError, MismatchError, ModelError, PoolError
from kvcluster.shard import admission
from tests.builders import (
    BLOCK,
    eventually,
    fresh_request,
    full,
    kv_bytes,
    model_with,
    random_kv,
    recurrent,
)
from tests.in_process import starting

TOKENS = 4 * BLOCK
POOL_BYTES = 256 << 10
PLAIN = replace(model_with(full(0, 1, 2, heads=3)), name="plain")
HYBRID = replace(model_with(full(0), recurrent(1, 2)), name="hybrid")


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield start


def save(worker, seed=0, request=None):
    request, kv = request or fresh_request(TOKENS + 1), random_kv(worker, TOKENS, seed)
    assert worker.save(request, kv, tokens=TOKENS) == TOKENS
    return request, kv


def loads_exactly(worker, request, kv):
    """True for a whole hit. A shorter one is checked too."""
    num_tokens = worker.load(request, loaded := worker.empty_kv(TOKENS))
    length = None if num_tokens == TOKENS else num_tokens
    assert kv_bytes(loaded, length) == kv_bytes(kv, length)
    return num_tokens == TOKENS


def test_two_models_serve_side_by_side_and_never_hit_each_others_pages(start):
    shards, request = start(pool_bytes=POOL_BYTES), fresh_request(TOKENS + 1)
    near, far = (
        [shards.attach(f"{m.name}-{node}", node=node, model=m) for m in (PLAIN, HYBRID)]
        for node in (0, 1)
    )
    kvs = [save(near[0], 0, request)[1]]
    assert not loads_exactly(near[1], request, kvs[0])
    kvs.append(save(near[1], 1, request)[1])
    for workers in (near, far):
        assert all(map(loads_exactly, workers, [request] * 2, kvs))


def test_each_tier_goes_to_whichever_model_has_the_traffic(start):
    shards = start(
        nodes=1, pool_bytes=POOL_BYTES, host_bytes=2 * POOL_BYTES, cache={"eviction": "lru"}
    )
    workers = {model.name: shards.attach(model.name, model=model) for model in (PLAIN, HYBRID)}
    for name, count in (("plain", 60), ("hybrid", 250), ("plain", 60)):
        saved = [save(workers[name], seed) for seed in range(count)]
        for tier in shards.tiers(0):
            assert tier.bytes_by_model.keys() == {name}
            assert tier.used_bytes > 0.9 * tier.capacity_bytes
        assert sum(loads_exactly(workers[name], *each) for each in saved) > count // 3


def test_spills_and_drains_reach_shards_that_never_saw_the_layout(start):
    shards = start(nodes=3, pool_bytes=POOL_BYTES, cache={"spill": True, "eviction": "lru"})
    worker, saved = shards.attach("hybrid", node=0, model=HYBRID), []

    def has_spilled():
        saved.append(save(worker, len(saved)))
        return any(shards.tiers(node)[0].num_pages for node in (1, 2))

    eventually(has_spilled)
    assert shards.drain(node=0).left_bytes == 0
    worker.close()
    shards.stop(0)
    eventually(lambda: shards.lookup(saved[-1][0], model="hybrid").tokens == TOKENS)
    reader = shards.attach("reader", node=1, model=HYBRID)
    assert all(loads_exactly(reader, *each) for each in saved[-40:])


def test_a_later_model_with_larger_pages_streams_through_a_window_of_its_own(start):
    shards = start(pool_bytes=POOL_BYTES, host_bytes=4 * POOL_BYTES, cache={"pull": "always"})
    large = model_with(full(0, 1, heads=64))  # 64 KiB a page, so four do not fit the pool
    saver, reader = (shards.attach(f"at-{node}", node=node, model=large) for node in (0, 1))
    assert loads_exactly(reader, *save(saver))
    assert [each.slot_bytes for each in shards.shards[1].contents.media.windows] == [
        32 << 10,
        64 << 10,
    ]
    assert shards.tiers(1)[0].num_pages == 0


def test_one_layout_too_many_is_refused_until_another_has_gone(start):
    shards = start(nodes=1, pool_bytes=5 << 20)
    models = [
        replace(model_with(full(0, heads=n + 1)), weights=f"w{n}")
        for n in range(admission.MAX_LAYOUTS + 1)
    ]
    saved = []
    for model in models[:-1]:
        with shards.attach("a", model=model) as worker:
            saved.append(save(worker))
    with pytest.raises(PoolError, match="takes 64 page layouts at once"):
        shards.attach("a", model=models[-1])
    with shards.attach("a", model=models[7]) as worker:
        assert loads_exactly(worker, *saved[7])
    shards.invalidate(weights="w0")
    worker = shards.attach("a", model=models[-1])
    assert loads_exactly(worker, *save(worker))


def test_two_models_that_claim_the_same_keys_do_not_both_attach(start):
    shards = start()
    shards.attach("a", node=0, model=(plain := replace(PLAIN, config_digest="same")))
    impostor = replace(plain, name="other", groups=(full(0, 1, 2, heads=5),))
    with pytest.raises(MismatchError, match="other has the keys of plain"):
        shards.attach("b", node=0, model=impostor)


def test_a_scheduler_selects_by_model_weights_and_labels(start):
    shards = start()
    old = shards.attach("old", node=0, model=PLAIN, labels={"zone": "a", "tier": "gold"})
    shards.attach("new", node=1, model=PLAIN, weights="v2", labels={"zone": "b"})
    shards.attach("other", node=1, model=HYBRID, labels={"zone": "a"})
    request, _ = save(old)
    cases = [
        ({}, ["new", "old", "other"], TOKENS),
        ({"model": "plain"}, ["new", "old"], TOKENS),
        ({"model": "hybrid"}, ["other"], 0),
        ({"model": "plain", "weights": "v2"}, ["new"], 0),
        ({"labels": {"zone": "a"}}, ["old", "other"], TOKENS),
        ({"labels": {"zone": "a", "tier": "silver"}}, [], 0),
    ]
    for selection, workers, tokens in cases:
        assert sorted(each.worker for each in shards.route(request, **selection)) == workers
        assert shards.lookup(request, **selection).tokens == tokens
    assert "matches" in shards.lookup(request, model="misspelt").reason
    for bad in ({"model": PLAIN}, {"labels": ["zone"]}, {"labels": {"zone": 1}}):
        with pytest.raises(ConfigError, match="text"):
            shards.route(request, **bad)


def test_status_shows_memory_by_model(start):
    shards = start()
    for node, model in enumerate((PLAIN, HYBRID)):
        save(shards.attach(model.name, node=node, model=model))
    expected = {
        "hybrid": {"pool_bytes": 4 * 1024 + 352, "host_bytes": 0, "disk_bytes": 0, "workers": 1},
        "plain": {"pool_bytes": 4 * 4608, "host_bytes": 0, "disk_bytes": 0, "workers": 1},
    }
    eventually(lambda: shards.status()["models"] == expected)
    assert [each["model"] for each in shards.status()["workers"]] == ["plain", "hybrid"]


def in_house(*groups):
    return ModelSpec(
        name="in-house",
        model_type="in-house",
        num_layers=2,
        groups=groups,
        vocab_size=1000,
        dtype="bfloat16",
        compute_dtype="bfloat16",
        weights="v1",
    )


def test_models_described_without_a_config_are_told_apart_by_their_shapes(start):
    shards, request = start(), Request(range(TOKENS + 1))
    same_size = replace(full(0, 1), kv_heads=1, head_dim=16, v_head_dim=16)
    first, second = (
        shards.attach(n, node=0, model=in_house(g))
        for n, g in (("a", full(0, 1)), ("b", same_size))
    )
    kv = save(first, request=request)[1]
    assert (loads_exactly(first, request, kv), loads_exactly(second, request, kv)) == (True, False)


UNEVEN = StateTensor(role="conv", shape=(5, 2), dtype="float32", parts=((2, 2),))


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        (full(0, 2), "layers must ascend within"),
        (full(1, 0), "layers must ascend"),
        (replace(full(0), kind="window"), "needs a window"),
        (replace(full(0), kind="sliding"), "kind must be"),
        (replace(full(0), v_head_dim=0), "v_head_dim"),
        (LayerGroup(kind="state", layers=(0,)), "needs states"),
        (LayerGroup(kind="state", layers=(0,), states=(UNEVEN,)), "must add up"),
    ],
)
def test_a_mistake_in_a_description_is_named(start, group, cause):
    with pytest.raises(ModelError, match=rf"groups\[0\]: .*{cause}"):
        start(nodes=1).attach("a", model=in_house(group))
