"""Turns a Hugging Face config into a `ModelSpec`, or refuses it by name."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from kvcluster.errors import ModelError
from kvcluster.model.dtypes import dtype_name
from kvcluster.model.groups import LayerGroup
from kvcluster.model.spec import ModelSpec

_FULL_ATTENTION_TYPES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
_NO_EFFECT = ("_name_or_path", "_commit_hash", "transformers_version", "use_cache")


def describe(config: Mapping[str, Any], name: str, dtype: object, weights: str | None) -> ModelSpec:
    model_type = config.get("model_type")
    if model_type not in _FULL_ATTENTION_TYPES:
        raise ModelError(
            f"{name}: model_type {model_type!r} is not one of {', '.join(_FULL_ATTENTION_TYPES)}"
        )
    if _has_window(config):
        raise ModelError(f"{name}: sliding-window attention is not supported")

    def count(*fields: str, default: int | None = None) -> int:
        value = next((config[field] for field in fields if config.get(field) is not None), default)
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ModelError(f"{name}: {fields[0]} must be a positive integer, not {value!r}")
        return value

    heads = count("num_attention_heads", "n_head")
    default_dim = 128 if model_type == "qwen3" else count("hidden_size", "n_embd") // heads
    head_dim = count("head_dim", default=default_dim)
    default_kv_heads = {"mistral": 8, "qwen2": 32, "qwen3": 32}.get(model_type, heads)
    group = LayerGroup(
        kind="full",
        layers=tuple(range(count("num_hidden_layers", "n_layer"))),
        kv_heads=count("num_key_value_heads", default=default_kv_heads),
        head_dim=head_dim,
        v_head_dim=head_dim,
    )
    rope = {"rope_theta": config.get("rope_theta")}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type, stable_tokens = rope.get("rope_type") or rope.get("type"), None
    if rope_type == "longrope":
        stable_tokens = rope.get("original_max_position_embeddings") or count(
            "original_max_position_embeddings", "max_position_embeddings"
        )
    elif rope_type == "dynamic":
        stable_tokens = count("max_position_embeddings")
    settings = _canonical({key: value for key, value in config.items() if key not in _NO_EFFECT})
    cache_dtype = dtype_name(dtype or config.get("dtype") or config.get("torch_dtype") or "float32")
    return ModelSpec(
        name=name,
        model_type=model_type,
        num_layers=len(group.layers),
        groups=(group,),
        vocab_size=count("vocab_size") if "vocab_size" in config else None,
        dtype=cache_dtype,
        compute_dtype=cache_dtype,
        weights=weights,
        quantization=_canonical(config.get("quantization_config")),
        rope=_canonical(rope),
        config_digest=hashlib.sha256(settings.encode()).hexdigest(),
        # At the limit itself, transformers may keep the frequencies of an earlier, longer call.
        max_stable_tokens=stable_tokens and stable_tokens - 1,
    )


def _has_window(config: Mapping[str, Any]) -> bool:
    if config["model_type"] == "mistral":
        return config.get("sliding_window", 4096) is not None
    return bool(config.get("use_sliding_window"))


def _canonical(settings: object) -> str:
    return (
        json.dumps(settings, sort_keys=True, separators=(",", ":"), default=str) if settings else ""
    )
