import pytest
import torch

import kvcluster
from kvcluster import KVClusterError
from kvcluster.engines.transformers import attach
from tests.builders import BLOCK
from tests.engines.hybrid_models import (
    REFUSED,
    SERVED,
    WINDOW,
    assert_same_output,
    build_hybrid,
    cache_tensors,
    spec_of,
)
from tests.engines.models import EXACT, assert_identical, fresh_prompt
from tests.engines.vision_models import build_vision_model, inputs_for, text

both_modes = pytest.mark.parametrize("layer_wise", [False, True], ids=["whole", "layers"])


def reused(cached, model, ids, **options):
    """The tokens that a call loads, once its output matches that of no cache."""
    outputs = []
    for generate in (cached.generate, model.generate):
        torch.manual_seed(1)
        outputs.append(generate(ids, **EXACT | options))
    assert_same_output(*outputs)
    assert not [name for name in cached.stats() if name.startswith(("failed", "uncacheable"))]
    return cached.last_reuse.tokens


def extended(ids, num_tokens):
    return torch.cat([ids, fresh_prompt(num_tokens)], 1)


def cache_bytes(output):
    return [each.numpy().tobytes() for each in cache_tensors(output)]


@both_modes
@pytest.mark.parametrize("kind", SERVED)
def test_another_node_resumes_at_the_end_the_branch_and_the_next_turn(pair, kind, layer_wise):
    model, shared = build_hybrid(kind), fresh_prompt(3 * BLOCK + 2)
    cluster, a, b = pair(model, layer_wise)
    ids, options = extended(shared, 2 * BLOCK + 3), EXACT | {"max_new_tokens": BLOCK}
    first, second = a.generate(ids, **options), b.generate(ids, **options)

    assert b.last_reuse.tokens == 5 * BLOCK
    assert b.last_reuse.pulled_bytes["tcp"] > 0
    assert_same_output(second, model.generate(ids, **options))
    # Both went on from the same boundary, so any byte changed on the way would show.
    if kind != "deepseek_v3" or layer_wise:
        assert_identical(second, first)
        assert cache_bytes(second) == cache_bytes(first)
    else:  # its first prefill never paused
        for ours, theirs in zip(cache_tensors(second), cache_tensors(first), strict=True):
            assert torch.equal(ours[:, :, : 5 * BLOCK], theirs[:, :, : 5 * BLOCK])

    assert reused(b, model, extended(first.sequences, 5)) == 6 * BLOCK
    # The second prompt shows where they branch, from the full-attention blocks that they share.
    at_once = 3 * BLOCK if kind == "deepseek_v3" else 0
    assert reused(a, model, extended(shared, 2 * BLOCK)) == at_once
    at_branch = 0 if kind in ("mistral", "mamba2") else 3 * BLOCK  # these have no such blocks
    assert reused(b, model, extended(shared, 2 * BLOCK)) == at_branch
    assert cluster.leases(0) == cluster.leases(1) == 0


@both_modes
@pytest.mark.parametrize("kind", ["mistral", "mamba2"])
def test_a_long_prompt_can_be_resumed_at_each_interval(pair, kind, layer_wise):
    model, ids = build_hybrid(kind), fresh_prompt(10 * BLOCK + 1)
    _, a, b = pair(model, layer_wise, boundary_interval=4 * BLOCK)
    assert reused(a, model, ids) == 0
    assert reused(b, model, extended(ids[:, : 8 * BLOCK], 3)) == 8 * BLOCK
    assert reused(b, model, extended(ids[:, : 5 * BLOCK], 3)) == 4 * BLOCK


@pytest.mark.parametrize("kind", ["gemma3_text", "bamba"])
def test_short_prompts_compute_at_least_their_last_token(pair, kind):
    model = build_hybrid(kind)
    _, a, b = pair(model)
    for length in (1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK):
        ids = fresh_prompt(length)
        assert reused(a, model, ids) == 0
        assert reused(b, model, ids) == (length - 1) // BLOCK * BLOCK
        assert reused(b, model, extended(ids, 2)) == length // BLOCK * BLOCK


@both_modes
@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3", "falcon_h1"])
def test_beams_and_samples_keep_their_output(pair, kind, layer_wise):
    model = build_hybrid(kind)
    _, a, b = pair(model, layer_wise)
    for options in ({"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}):
        ids = fresh_prompt(3 * BLOCK - 1)
        assert reused(a, model, ids, **options) == 0
        assert reused(b, model, extended(ids, BLOCK), **options) == 2 * BLOCK
        assert reused(a, model, ids) == 2 * BLOCK


@both_modes
def test_a_window_model_never_pauses_or_resumes_inside_an_image(pair, layer_wise):
    model = build_vision_model("llava", model_type="mistral", sliding_window=WINDOW).float()
    _, a, b = pair(model, layer_wise)
    start = [text(BLOCK + 3), 1, text(BLOCK), 2]  # the second image is at 51 to 66

    def run(cached, *rest, **options):
        inputs = inputs_for("llava", *start, *rest)
        ours, plain = (each.generate(**inputs, **EXACT | options) for each in (cached, model))
        assert torch.equal(ours.sequences, plain.sequences)
        torch.testing.assert_close(ours.logits, plain.logits, atol=1e-4, rtol=0)
        assert not [name for name in cached.stats() if name.startswith("failed")]
        return cached.last_reuse.tokens

    assert [run(a, text(2)), run(b, text(2))] == [0, 3 * BLOCK]
    # Beams cannot resume between two images, so they ask again for less.
    assert [run(b, text(2), num_beams=2), run(a, text(2), num_beams=2)] == [0, BLOCK]


@pytest.mark.parametrize("kind", REFUSED)
def test_a_family_that_cannot_resume_exactly_is_refused_by_name(attached, kind):
    with pytest.raises(KVClusterError, match=f"cannot serve {kind}: .*(Mamba-1|indexer)"):
        attached(build_hybrid(kind))


@pytest.mark.slow
def test_a_hybrid_resumes_across_real_nodes():
    model, ids = build_hybrid("qwen3_next"), fresh_prompt(3 * BLOCK + 5)
    config = {"pool": {"size": "4MiB", "device": "cpu"}}
    with (
        kvcluster.local(spec_of(model), nodes=2, config=config) as cluster,
        attach(cluster, model, name="a", node=0) as a,
        attach(cluster, model, name="b", node=1, layer_wise=True) as b,
    ):
        first = a.generate(ids, **EXACT)
        assert cache_bytes(b.generate(ids, **EXACT)) == cache_bytes(first)
        assert b.last_reuse.pulled_bytes["tcp"] > 0
        assert reused(b, model, ids) == 3 * BLOCK
