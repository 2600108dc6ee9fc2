from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvcluster import Cluster
from kvcluster.engines.transformers.weights import digest_model, take_stamp
from kvcluster.errors import PoolError
from tests.builders import BLOCK
from tests.engines.models import EXACT, assert_identical, build_model, fresh_prompt


def keys_of(model):
    return model.model.layers[0].self_attn.k_proj


def edit_one_element(model):
    with torch.no_grad():
        keys_of(model).weight[0, 1] += 1


CHANGES = {
    "in place": edit_one_element,
    "through data": lambda model: keys_of(model).weight.data.mul_(2),
    "new data": lambda model: setattr(keys_of(model).weight, "data", -keys_of(model).weight.data),
    "new parameter": lambda model: setattr(
        keys_of(model), "weight", torch.nn.Parameter(-keys_of(model).weight)
    ),
    "cast": lambda model: model.bfloat16(),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
    "config": lambda model: model.set_attn_implementation("eager"),
}


@pytest.mark.parametrize("weights", [None, "v1"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_moves_to_a_namespace_of_its_own(attached, change, weights):
    model, ids = build_model(), fresh_prompt(2 * BLOCK + 1)
    cached, unchanged = attached(model, weights=weights), attached(build_model(), weights=weights)
    cached.generate(ids[:, : BLOCK + 1], **EXACT)

    CHANGES[change](model)

    assert_identical(cached.generate(ids, **EXACT), model.generate(ids, **EXACT))
    assert cached.last_reuse.tokens == 0
    cached.generate(ids, **EXACT)
    assert cached.last_reuse.tokens == 2 * BLOCK
    unchanged.generate(ids, **EXACT)
    assert unchanged.last_reuse.tokens == BLOCK
    assert cached.stats()["weights_changes"] == 1


@pytest.mark.parametrize("weights", [None, "v2"])
def test_replicas_share_again_after_the_same_update(attached, weights):
    ids = fresh_prompt(BLOCK + 1)
    for expected in (0, BLOCK):
        model = build_model()
        cached = attached(model, weights="v1")
        edit_one_element(model)
        cached.update_weights(weights)
        cached.generate(ids, **EXACT)
        assert cached.last_reuse.tokens == expected


def test_nothing_is_saved_if_the_weights_change_during_the_call(attached):
    model = build_model()
    cached = attached(model)

    def update(ids, scores):
        edit_one_element(model)
        return scores

    cached.generate(fresh_prompt(BLOCK), logits_processor=[update], **EXACT)
    assert cached.stats() == {"calls": 1, "loads": 1, "failed_saves.weights": 1}


def test_a_model_that_cannot_attach_after_a_cast_runs_uncached_until_the_next(attached):
    model, ids = build_model(), fresh_prompt(BLOCK + 1)
    cached = attached(model)
    model.float()
    with mock.patch.object(Cluster, "attach", side_effect=PoolError("no room")):
        assert_identical(cached.generate(ids, **EXACT), model.generate(ids, **EXACT))
    assert cached.last_reuse.reason == "detached"
    model.half()
    cached.generate(ids, **EXACT)
    assert cached.stats()["saved_tokens"] == BLOCK


def test_a_model_that_is_cast_goes_on_in_its_new_layout(attached):
    model, ids = build_model(), fresh_prompt(BLOCK + 1)
    cached, reused = attached(model), []
    for dtype in (model.dtype, torch.float32, torch.float32):
        model.to(dtype)
        cached.generate(ids, **EXACT)
        reused.append(cached.last_reuse.tokens)
    assert reused == [0, 0, BLOCK]


def test_the_digest_follows_content_and_overrides_but_not_paths(tmp_path):
    model = build_model()
    for folder in "ab":
        model.save_pretrained(tmp_path / folder)

    def digest(folder, **overrides):
        return digest_model(AutoModelForCausalLM.from_pretrained(tmp_path / folder, **overrides))

    assert digest("a") == digest("b") == digest_model(model)
    assert digest("a") != digest("a", rms_norm_eps=0.1)
    assert digest("a") != digest("a", dtype=torch.bfloat16)


def test_a_model_made_in_inference_mode_is_watched_too():
    with torch.inference_mode():
        model = build_model()
        stamp = take_stamp(model)
        assert take_stamp(model) == stamp
        keys_of(model).weight.mul_(2)
        assert take_stamp(model) != stamp
