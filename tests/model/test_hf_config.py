import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcluster import ModelSpec
from kvcluster.errors import ModelError
from kvcluster.model.families import FAMILIES
from tests.builders import TINY_CONFIG, tiny_model

NO_VOCABULARY = {key: value for key, value in TINY_CONFIG.items() if key != "vocab_size"}


@pytest.mark.parametrize("nest", ["text_config", "llm_config", "language_config"])
def test_a_nested_language_model(nest):
    outer = {"model_type": "a_vlm", "image_token_index": 7, "video_token_id": 5}
    spec = ModelSpec.from_hf(outer | {nest: TINY_CONFIG, "vocab_size": 9})
    assert (spec.groups, spec.vocab_size, spec.dtype) == (tiny_model().groups, 1000, "bfloat16")
    assert spec.placeholder_tokens == (5, 7)
    assert ModelSpec.from_hf(outer | {nest: NO_VOCABULARY, "vocab_size": 9}).vocab_size == 9


def test_an_unknown_vocabulary_warns_once(caplog):
    assert tiny_model().vocab_size == 1000
    assert ModelSpec.from_hf(NO_VOCABULARY).vocab_size is None
    (record,) = caplog.records
    assert "vocab_size" in record.getMessage()


def test_fields_that_a_family_does_not_read_are_ignored():
    assert tiny_model(sliding_window=8, v_head_dim=2, kv_lora_rank=4).groups == tiny_model().groups


@pytest.mark.parametrize(
    ("options", "cache", "compute"),
    [
        ({"dtype": "auto", "kv_dtype": "auto"}, "bfloat16", "bfloat16"),
        ({"dtype": "fp16"}, "float16", "float16"),
        ({"dtype": "fp8"}, "float8_e4m3fn", "bfloat16"),
        ({"dtype": "fp16", "kv_dtype": "fp8_e5m2"}, "float8_e5m2", "float16"),
    ],
)
def test_cache_and_compute_dtypes(options, cache, compute):
    spec = ModelSpec.from_hf(TINY_CONFIG | {"model_type": "falcon_h1"}, **options)
    assert (spec.dtype, spec.compute_dtype) == (cache, compute)
    assert [each.dtype for each in spec.groups[1].states] == [compute, "float32"]


def test_speculative_settings_do_not_depend_on_their_order():
    given_settings = [{"method": "eagle", "k": 3}, {"k": 3, "method": "eagle"}, {"k": 4}, None]
    texts = [ModelSpec.from_hf(TINY_CONFIG, speculative=s).speculative for s in given_settings]
    assert [texts.index(each) for each in texts] == [0, 0, 2, 3]


def test_nested_quantisation_and_rope_count_and_nested_paths_do_not():
    def nested(**changes):
        return ModelSpec.from_hf({"text_config": TINY_CONFIG | changes})

    assert "awq" in nested(quantization_config={"quant_method": "awq"}).quantization
    assert nested(_name_or_path="/a").config_digest == nested().config_digest
    by_type = {"full_attention": {"rope_type": "dynamic"}, "sliding_attention": {"rope_theta": 9}}
    spec = nested(rope_parameters=by_type)
    assert (spec.max_stable_tokens, '"rope_theta":9' in spec.rope) == (2047, True)


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_longrope_under_any_of_its_names(name):
    spec = tiny_model(model_type="phi3", rope_scaling={"type": name, "long_factor": [1.0]})
    assert spec.max_stable_tokens == 4095


def test_ranks_divide_state_heads_and_replicate_a_lone_group_or_latent():
    (state,) = tiny_model(
        model_type="mamba2", num_heads=8, head_dim=8, n_groups=1, state_size=5
    ).groups
    assert [each.shape for each in state.for_rank(2).states] == [(32 + 5 + 5, 4), (4, 8, 5)]
    mla, delta = ModelSpec.from_hf({"model_type": "kimi_linear"}).groups
    assert (mla.for_rank(4), mla.num_shares(4), delta.num_shares(4)) == (mla, 1, 4)
    assert 4 * delta.for_rank(4).entry_bytes("bfloat16") == delta.entry_bytes("bfloat16")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "rwkv"}, "rwkv"),
        ({"model_type": "paligemma", "text_config": TINY_CONFIG}, "paligemma"),
        ({"model_type": "a_vlm", "text_config": {"hidden_size": 8}}, "a_vlm"),
        ({"text_config": "llama"}, "text_config"),
        ({"layer_types": ["full_attention", "novel_attention"]}, "novel_attention"),
        ({"layer_types": ["full_attention"]}, "num_hidden_layers"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "gemma2", "sliding_window": None}, "sliding_window"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "--"}, "no layer caches"),
        ({"rope_scaling": {"rope_type": "novel"}}, "novel"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_key_value_heads": True}, "num_key_value_heads"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"image_token_id": "7"}, "image_token_id"),
        ({"dtype": "float8_e5m2"}, "dtype"),
    ],
)
def test_refusals_name_their_cause(changes, named):
    with pytest.raises(ModelError, match=named):
        tiny_model(**changes)


FIELDS = sorted(
    {name for family in FAMILIES.values() for name in (*family.defaults, *family.aliases)}
    | {*TINY_CONFIG, "layer_types", "per_layer_config", "rope_parameters", "linear_attn_config"}
)
JUNK = [None, True, -1, 0, 3, 1.5, "x", [], [None], [[1]], {"0": 1}, {"type": []}]


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(FAMILIES)),
    st.dictionaries(st.sampled_from(FIELDS), st.sampled_from(JUNK), max_size=4),
)
def test_a_damaged_config_gives_sound_groups_or_a_model_error(model_type, damage):
    try:
        spec = ModelSpec.from_hf({"model_type": model_type, "vocab_size": 9} | damage)
    except ModelError:
        return
    assert all(
        g.entry_bytes(spec.dtype) > 0 and g.layers[-1] < spec.num_layers for g in spec.groups
    )


def test_neither_transformers_nor_torch_is_imported():
    code = (
        f"import sys, kvcluster; kvcluster.ModelSpec.from_hf({TINY_CONFIG});"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
