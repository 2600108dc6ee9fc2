import json

import pytest

from kvcluster import digest_adapter
from kvcluster.errors import ModelError

CONFIG = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}


def save(folder, weights=b"weights", **changes):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(changes | CONFIG | changes))
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder


def test_the_name_the_path_and_a_trainers_files_do_not_count(tmp_path):
    other = save(
        tmp_path / "b",
        target_modules=["v_proj", "q_proj"],
        base_model_name_or_path="elsewhere",
        lora_dropout=0.1,
    )
    for name in "README.md", "optimizer.pt", "rng_state_0.pth", "training_args.bin":
        (other / name).write_text("anything")
    assert digest_adapter(str(other)) == digest_adapter(save(tmp_path / "a"))


@pytest.mark.parametrize(
    "change",
    [
        {"weights": b"retrained"},
        {"lora_alpha": 32},
        {"use_rslora": True},
        {"target_modules": ["q_proj"]},
        {"a_future_setting": 1},
    ],
)
def test_new_content_at_the_same_path_has_a_new_digest(tmp_path, change):
    assert digest_adapter(save(tmp_path)) != digest_adapter(save(tmp_path, **change))


def test_further_weights_count(tmp_path):
    before = digest_adapter(save(tmp_path))
    (tmp_path / "new_embeddings.safetensors").write_bytes(b"rows")
    assert digest_adapter(tmp_path) != before


def test_a_folder_that_is_no_adapter_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"adapter_config\.json"):
        digest_adapter(tmp_path)
    for text, problem in ("{", "not JSON"), ("[]", "JSON object"), ("{}", "no adapter weights"):
        (tmp_path / "adapter_config.json").write_text(text)
        with pytest.raises(ModelError, match=problem):
            digest_adapter(tmp_path)
