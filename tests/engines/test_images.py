import peft
import pytest
import torch

from kvcluster.engines.transformers import Reuse
from kvcluster.engines.transformers.families import FAMILIES
from tests.builders import BLOCK
from tests.engines.models import EXACT, assert_identical, assert_resumed, cache_of
from tests.engines.vision_models import (
    IMAGE,
    VIDEO,
    build_vision_model,
    inputs_for,
    record_encoded_pixels,
    text,
)

every_family = pytest.mark.parametrize("kind", FAMILIES)


def reused(cached, model, inputs, **options):
    """The tokens that a call loads, once its output and all its KV match those of no cache."""
    ours = cached.generate(**inputs, **EXACT | options)
    plain = model.generate(**inputs, **EXACT | options)
    assert cached.last_reuse.reason is None
    assert not [name for name in cached.stats() if name.startswith(("failed", "uncacheable"))]
    assert_resumed(ours, plain, 0)
    for mine, theirs in zip(cache_of(ours).layers, cache_of(plain).layers, strict=True):
        torch.testing.assert_close(mine.keys, theirs.keys, atol=0.02, rtol=0)
        torch.testing.assert_close(mine.values, theirs.values, atol=0.02, rtol=0)
    return cached.last_reuse.tokens


@every_family
def test_a_hit_ends_at_the_first_image_that_differs(attached, kind):
    model = build_vision_model(kind)
    a, b = attached(model), attached(build_vision_model(kind), node=1)
    before, between, after = text(BLOCK + 2), text(BLOCK), text(BLOCK)

    def call(first, second):
        return inputs_for(kind, before, first, between, second, after)

    assert_identical(a.generate(**call(1, 2), **EXACT), model.generate(**call(1, 2), **EXACT))
    assert_resumed(b.generate(**call(1, 2), **EXACT), model.generate(**call(1, 2), **EXACT), 80)
    assert b.last_reuse.tokens == 5 * BLOCK
    assert reused(b, model, call(1, 3)) == 3 * BLOCK
    assert reused(b, model, call(2, 1)) == BLOCK


@every_family
def test_only_images_past_the_hit_are_encoded(attached, kind):
    model = build_vision_model(kind)
    cached, encoded = attached(model), record_encoded_pixels(model)
    before, between, after = text(2), text(BLOCK), text(BLOCK)
    for second in (2, 3, 3):
        inputs = inputs_for(kind, before, 1, between, second, after)
        cached.generate(**inputs, max_new_tokens=1)
    assert encoded == [inputs["pixel_values"].numel(), inputs["pixel_values"].numel() // 2]


@every_family
def test_a_hit_that_ends_inside_an_image_backs_off_to_its_start(attached, kind):
    model, start = build_vision_model(kind), [text(3), 1, text(2), 2]
    cached = attached(model)
    assert reused(cached, model, inputs_for(kind, *start, text(BLOCK))) == 0
    assert reused(cached, model, inputs_for(kind, *start, text(BLOCK))) == 3 + 16 + 2


@pytest.mark.parametrize("kind", ["idefics3", "llava", "qwen2_vl"])
def test_beams_resume_after_all_images_or_before_any(attached, kind):
    model, before, between, after = build_vision_model(kind), text(5), text(BLOCK), text(BLOCK)
    cached = attached(model)
    for second, expected in [(2, 0), (2, 4 * BLOCK), (3, 5)]:
        inputs = inputs_for(kind, before, 1, between, second, after)
        assert reused(cached, model, inputs, num_beams=2) == expected


@every_family
def test_text_alone_is_cached_whatever_call_came_before(attached, kind):
    model, words = build_vision_model(kind), text(2 * BLOCK + 3)
    cached = attached(model)
    assert reused(cached, model, inputs_for(kind, words)) == 0
    assert reused(cached, model, inputs_for(kind, words, 1, text(2))) == 2 * BLOCK
    assert reused(cached, model, inputs_for(kind, words)) == 2 * BLOCK


@pytest.mark.parametrize("num_after", [0, 2])
def test_generated_tokens_are_reused_only_at_their_own_positions(attached, num_after):
    model, pieces = build_vision_model("qwen2_vl"), [text(BLOCK), 1, text(num_after)]
    cached, inputs = attached(model), inputs_for("qwen2_vl", *pieces)
    output = cached.generate(**inputs, max_new_tokens=BLOCK + 1, suppress_tokens=[IMAGE, VIDEO])
    turn = inputs_for("qwen2_vl", *pieces, output[0, inputs["input_ids"].shape[1] :].tolist())
    assert reused(cached, model, turn) == (3 if num_after else 2) * BLOCK


def test_the_grid_is_part_of_an_images_id(attached):
    model, inputs = build_vision_model("qwen2_vl"), inputs_for("qwen2_vl", text(17), 1, text(17))
    cached = attached(model)
    cached.generate(**inputs, **EXACT)
    assert reused(cached, model, inputs | {"image_grid_thw": torch.tensor([[1, 4, 16]])}) == BLOCK


def test_the_mask_is_part_of_a_tiles_id_and_a_padding_tile_is_not(attached):
    model, inputs = build_vision_model("idefics3"), inputs_for("idefics3", text(17), 1, text(17))
    cached, names = attached(model), ("pixel_values", "pixel_attention_mask")
    cached.generate(**inputs, **EXACT)
    padded = {name: torch.cat([torch.zeros_like(inputs[name]), inputs[name]], 1) for name in names}
    assert reused(cached, model, inputs | padded) == 3 * BLOCK
    inputs["pixel_attention_mask"][..., 8:] = False
    assert reused(cached, model, inputs) == BLOCK


@every_family
def test_saving_stops_at_a_generated_placeholder(attached, kind):
    model, inputs = build_vision_model(kind), inputs_for(kind, text(2), 1, text(BLOCK))
    cached = attached(model)
    forced = {"sequence_bias": [[[IMAGE], 1000.0]], "max_new_tokens": BLOCK}
    assert reused(cached, model, inputs, **forced) == 0
    assert cached.stats()["saved_tokens"] == 2 * BLOCK
    assert reused(cached, model, inputs, **forced) == 2 * BLOCK


@pytest.mark.parametrize(("kind", "layer"), [("llava", "patch_embedding"), ("qwen2_vl", "qkv")])
def test_an_adapter_in_the_vision_tower_is_keyed_with_the_images(attached, kind, layer):
    config = peft.LoraConfig(target_modules=[layer], init_lora_weights=False)
    model = peft.get_peft_model(build_vision_model(kind), config).eval()
    cached, inputs = attached(model), inputs_for(kind, text(2), 1, text(BLOCK))
    for expected in (0, 2 * BLOCK):
        assert reused(cached, model, inputs) == expected
        with model.disable_adapter():
            assert reused(cached, model, inputs) == expected


def test_a_path_in_a_nested_config_does_not_divide_replicas(attached):
    inputs = inputs_for("llava", text(2), 1, text(BLOCK))
    for path, expected in [("here", 0), ("there", 2 * BLOCK)]:
        model = build_vision_model("llava")
        model.config.text_config.name_or_path = path
        assert reused(attached(model), model, inputs) == expected


def as_video(model, inputs):
    return {
        "input_ids": inputs["input_ids"].masked_fill(inputs["input_ids"] == IMAGE, VIDEO),
        "pixel_values_videos": inputs["pixel_values"],
        "video_grid_thw": inputs["image_grid_thw"],
        "mm_token_type_ids": 2 * inputs["mm_token_type_ids"],
    }


def as_features(model, inputs):
    features = model.get_image_features(inputs["pixel_values"], return_dict=True)
    return {"input_ids": inputs["input_ids"], "mm_encoder_outputs": {"image": features}}


UNKEYED = [
    ("pixel_values_videos", "qwen2_vl", as_video),
    ("mm_encoder_outputs", "llava", as_features),
    ("mm_token_type_ids", "qwen2_vl", lambda _, x: {k: x[k] for k in x if "type" not in k}),
    ("vision_feature_layer", "llava", lambda _, x: x | {"vision_feature_layer": -1}),
    ("placeholder", "llava", lambda _, x: {"input_ids": x["input_ids"]}),
]


@pytest.mark.parametrize(("reason", "kind", "change"), UNKEYED, ids=[x[0] for x in UNKEYED])
def test_an_input_that_is_not_keyed_goes_around_the_cache(attached, reason, kind, change):
    model = build_vision_model(kind)
    cached, inputs = attached(model), change(model, inputs_for(kind, text(BLOCK), 1, text(2)))
    assert_identical(cached.generate(**inputs, **EXACT), model.generate(**inputs, **EXACT))
    assert cached.last_reuse == Reuse(reason=reason)
    assert cached.stats() == {"calls": 1, f"uncacheable.{reason}": 1}


def test_another_family_caches_text_but_not_images(attached):
    model, words = build_vision_model("vipllava", like="llava"), text(BLOCK + 1)
    model.config.vision_feature_layers = [-1] * len(model.config.vision_feature_layers)
    cached, inputs = attached(model), inputs_for("llava", words, 1, text(2))
    assert [reused(cached, model, inputs_for("llava", words)) for _ in range(2)] == [0, BLOCK]
    assert_identical(cached.generate(**inputs, **EXACT), model.generate(**inputs, **EXACT))
    assert cached.last_reuse == Reuse(reason="pixel_values")


def test_images_that_do_not_fit_the_prompt_raise_as_they_would(attached):
    cached, inputs = attached(build_vision_model("idefics3")), inputs_for("idefics3", text(2), 1)
    with pytest.raises(ValueError, match="do not match"):
        cached.generate(**inputs | {"input_ids": inputs["input_ids"][:, :-1]}, **EXACT)
    assert cached.stats() == {"calls": 1, "uncacheable.media": 1}
