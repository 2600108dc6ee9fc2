"""Published configs, from the folder `models` under KVCLUSTER_TEST_DATA."""

import json
import os
from pathlib import Path

import pytest

from kvcluster import ModelSpec
from kvcluster.errors import ModelError
from tests.model.real_caches import described_cache, load_config, real_cache

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# vocab_size, then each group's kind, layers, window and bytes in bfloat16.
EXPECTED = {
    "DeepSeek-V3": (129280, ("mla", 61, None, 70272)),
    "DeepSeek-V3.2": (129280, ("mla", 61, None, 70272), ("mla", 61, None, 15616)),
    "Kimi-K3": (163840, ("mla", 24, None, 27648), ("state", 69, None, 454459392)),
    "Llama-4-Scout-17B-16E-Instruct": (
        202048,
        ("full", 12, None, 49152),
        ("window", 36, 8192, 147456),
    ),
    "Meta-Llama-3.1-8B": (128256, ("full", 32, None, 131072)),
    "MiMo-V2-Flash": (152576, ("full", 9, None, 23040), ("window", 39, 129, 199680)),
    "Mistral-7B": (32000, ("window", 32, 4096, 131072)),
    "Nemotron-H-56B-Base-8K": (131072, ("full", 10, None, 40960), ("state", 54, None, 914817024)),
    "Qwen2.5-VL-7B": (152064, ("full", 28, None, 57344)),
    "Qwen3-0.6B": (151936, ("full", 28, None, 114688)),
    "Qwen3-8B": (151936, ("full", 36, None, 147456)),
    "Qwen3-32B": (151936, ("full", 64, None, 262144)),
    "Qwen3-Next-80B-A3B": (151936, ("full", 12, None, 24576), ("state", 36, None, 77856768)),
    "Qwen3.5-27B": (248320, ("full", 16, None, 65536), ("state", 48, None, 154927104)),
    "gemma-3": (262208, ("full", 10, None, 81920), ("window", 52, 1024, 425984)),
    "gemma-4-26B-A4B": (262144, ("full", 5, None, 20480), ("window", 25, 1024, 204800)),
    "gpt-oss-20b": (201088, ("full", 12, None, 24576), ("window", 12, 128, 24576)),
}


@pytest.fixture
def models():
    folder = Path(os.environ.get("KVCLUSTER_TEST_DATA", ""), "models")
    if not os.environ.get("KVCLUSTER_TEST_DATA") or not folder.is_dir():
        pytest.skip("KVCLUSTER_TEST_DATA holds no models")
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_groups(models, name):
    spec = ModelSpec.from_hf(models / f"{name}.json")
    groups = [(g.kind, len(g.layers), g.window, g.entry_bytes(spec.dtype)) for g in spec.groups]
    assert (spec.vocab_size, *groups) == EXPECTED[name]


def test_compressed_attention_is_refused(models):
    with pytest.raises(ModelError, match=r"deepseek_v4.*compressed KV"):
        ModelSpec.from_hf(models / "DeepSeek-V4-Flash.json")


@pytest.mark.parametrize("name", EXPECTED)
def test_the_first_layers_match_the_real_cache(models, name):
    raw = json.loads((models / f"{name}.json").read_text())
    if raw["model_type"] == "kimi_k3":  # transformers has its language model, less the activation
        raw = raw["text_config"] | {"hidden_act": "silu"}
    spec, config = ModelSpec.from_hf(raw), load_config(raw)
    assert ModelSpec.from_hf(config.to_dict()).groups == spec.groups

    depth = 1 + max(group.layers[0] for group in spec.groups)
    text = config.get_text_config().to_dict()
    for field, value in text.items():
        if isinstance(value, list) and len(value) == spec.num_layers:
            text[field] = value[:depth]
    if overrides := text.get("per_layer_config"):
        text["per_layer_config"] = {n: each for n, each in overrides.items() if int(n) < depth}
    real = real_cache(load_config(text | {"num_hidden_layers": depth}))
    assert real == {n: held for n, held in described_cache(spec).items() if n < depth}
