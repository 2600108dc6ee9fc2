import json

import pytest

from kvcluster import ModelSpec
from kvcluster.errors import ModelError
from tests.builders import TINY_CONFIG


def test_a_dict_a_file_and_a_folder_read_the_same(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG), encoding="utf-8-sig")
    specs = [ModelSpec.from_hf(each) for each in (TINY_CONFIG, tmp_path / "config.json", tmp_path)]
    assert {(spec.groups, spec.dtype, spec.vocab_size, spec.weights) for spec in specs} == {
        (specs[0].groups, "bfloat16", 1000, None)
    }
    (group,) = specs[0].groups
    assert (group.kind, group.layers, group.kv_heads, group.head_dim) == ("full", (0, 1), 2, 8)


def test_a_folder_is_identified_by_its_weights_and_not_its_path(tmp_path):
    def identify(name, content):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
        (folder / "model.safetensors").write_bytes(content)
        return ModelSpec.from_hf(folder).weights

    assert identify("a", b"old") == identify("b", b"old") != identify("a", b"new")


@pytest.mark.download
def test_a_hub_name_resolves_to_a_commit():
    spec = ModelSpec.from_hf("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="fp32")
    kind, commit = spec.weights.split(":")
    assert (kind, len(commit), spec.dtype, len(spec.groups[0].layers)) == (
        "commit",
        40,
        "float32",
        30,
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), ("{", "not JSON"), ("[]", "JSON object"), ("{}", "model_type")],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(ModelError, match=cause):
        ModelSpec.from_hf(tmp_path / "config.json")


def test_any_setting_but_the_path_changes_the_configs_digest():
    changes = [
        {},
        {"_name_or_path": "/elsewhere"},
        {"partial_rotary_factor": 0.5},
        {"rms_norm_eps": 1},
    ]
    digests = [ModelSpec.from_hf(TINY_CONFIG | each).config_digest for each in changes]
    assert [digests.index(each) for each in digests] == [0, 0, 2, 3]


@pytest.mark.parametrize(
    ("rope_type", "stable"), [("longrope", 4095), ("dynamic", 8191), ("yarn", None)]
)
def test_the_length_past_which_rope_varies(rope_type, stable):
    rope = {"rope_type": rope_type, "original_max_position_embeddings": 4096}
    config = TINY_CONFIG | {"rope_scaling": rope, "max_position_embeddings": 8192}
    assert ModelSpec.from_hf(config).max_stable_tokens == stable
