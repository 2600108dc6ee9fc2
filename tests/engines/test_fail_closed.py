import contextlib

import pytest
import torch
from transformers import DynamicCache

from kvcluster.engines.transformers import Reuse
from tests.builders import BLOCK
from tests.engines.models import EXACT, assert_identical, assert_resumed, build_model, fresh_prompt

LENGTH = 2 * BLOCK + 3
ARGUMENTS = [
    ("padding", lambda ids: {"attention_mask": (torch.arange(LENGTH) > 2).long()[None]}),
    ("padding", lambda ids: {"pad_token_id": int(ids[0, 0]), "eos_token_id": 1}),
    ("position_ids", lambda ids: {"position_ids": 2 * torch.arange(LENGTH)[None]}),
    ("token_type_ids", lambda ids: {"token_type_ids": torch.ones_like(ids)}),
    ("inputs_embeds", lambda ids: {"inputs_embeds": torch.ones(1, LENGTH, 16).half()}),
    ("past_key_values", lambda ids: {"past_key_values": DynamicCache()}),
    ("cache_implementation", lambda ids: {"cache_implementation": "static"}),
    ("use_cache", lambda ids: {"use_cache": False}),
    ("assistant_model", lambda ids: {"assistant_model": build_model("gpt2")}),
    ("prompt_lookup_num_tokens", lambda ids: {"prompt_lookup_num_tokens": 2}),
    ("output_hidden_states", lambda ids: {"output_hidden_states": True}),
    ("output_attentions", lambda ids: {"output_attentions": True}),
    ("guidance_scale", lambda ids: {"guidance_scale": 2.0}),
    ("batch", lambda ids: {"input_ids": ids.repeat(2, 1)}),
]


def assert_bypassed(cached, model, reason, arguments):
    before = cached.stats()
    torch.manual_seed(0)
    ours = cached.generate(**arguments())
    torch.manual_seed(0)
    assert_identical(ours, model.generate(**arguments()))
    assert cached.last_reuse == Reuse(reason=reason)
    assert cached.stats() == before | {"calls": before["calls"] + 1, f"uncacheable.{reason}": 1}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(("reason", "extra"), ARGUMENTS, ids=[name for name, _ in ARGUMENTS])
def test_an_argument_that_is_not_keyed_neither_loads_nor_saves(attached, reason, extra):
    model, ids = build_model("gpt2"), fresh_prompt(LENGTH)
    cached = attached(model)
    cached.generate(ids, **EXACT)
    assert_bypassed(cached, model, reason, lambda: {"input_ids": ids} | EXACT | extra(ids))
    cached.generate(ids, **EXACT)
    assert cached.last_reuse.tokens == 2 * BLOCK


@pytest.mark.parametrize("name", ["pixel_values", "token_healing", "from_the_future"])
def test_an_argument_that_the_model_refuses_raises_as_it_would(attached, name):
    cached = attached(build_model())
    with pytest.raises(ValueError, match=f"{name}|tokenizer"):
        cached.generate(fresh_prompt(LENGTH), **{name: True})
    assert cached.stats() == {"calls": 1, f"uncacheable.{name}": 1}


STATES = [
    ("training", lambda model: model.model.layers[0].train()),
    ("autocast", lambda model: torch.autocast("cpu", torch.bfloat16)),
    ("hooks", lambda model: model.model.layers[0].mlp.register_forward_hook(lambda *x: x[2] + 1)),
    ("hooks", lambda model: setattr(model.model.layers[0].mlp, "forward", lambda x: x)),
    ("attention", lambda model: setattr(model.config, "is_causal", False)),
    ("attention", lambda model: setattr(model.config, "use_bidirectional_attention", True)),
    ("prefill_chunk_size", lambda model: model.generation_config.update(prefill_chunk_size=8)),
]


@pytest.mark.parametrize(("reason", "change"), STATES, ids=[name for name, _ in STATES])
def test_a_model_state_that_is_not_keyed_neither_loads_nor_saves(attached, reason, change):
    model, ids = build_model(), fresh_prompt(LENGTH)
    cached = attached(model)
    cached.generate(ids, **EXACT)
    changed = change(model)
    with changed if reason == "autocast" else contextlib.nullcontext():
        assert_bypassed(cached, model, reason, lambda: {"input_ids": ids} | EXACT)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_varies_is_cached_only_below_its_limit(attached, kind):
    limit = 3 * BLOCK
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        rope |= {"original_max_position_embeddings": limit}
    longest = limit if kind == "dynamic" else 4 * limit
    model = build_model(rope_parameters=rope, max_position_embeddings=longest)
    cached, ids = attached(model), fresh_prompt(4 * BLOCK)
    short = ids[:, :LENGTH]

    cached.generate(short, max_new_tokens=2 * BLOCK)
    assert cached.stats()["saved_tokens"] == limit - BLOCK  # the limit itself is not stable
    for length in (limit, limit + BLOCK):
        cached.generate(ids[:, :length], **EXACT)
        assert cached.last_reuse == Reuse(reason="rope")
    assert_resumed(cached.generate(short, **EXACT), model.generate(short, **EXACT), 2 * BLOCK)
    assert cached.last_reuse.tokens == 2 * BLOCK
    assert "weights_changes" not in cached.stats()
