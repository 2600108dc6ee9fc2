"""Turns a Hugging Face config into a `ModelSpec`, or refuses it by name."""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any

from kvcluster.errors import ModelError
from kvcluster.model.dtypes import ELEMENT_BYTES, dtype_name
from kvcluster.model.fields import Fields
from kvcluster.model.language_model import find_language_model
from kvcluster.model.layers import group_layers, read_layer_types
from kvcluster.model.rope import max_stable_tokens, rope_settings
from kvcluster.model.spec import ModelSpec

_NO_EFFECT = ("_name_or_path", "_commit_hash", "transformers_version", "use_cache")
logger = logging.getLogger(__name__)


def describe(
    config: Mapping[str, Any],
    name: str,
    *,
    dtype: object,
    kv_dtype: object,
    speculative: str | Mapping[str, Any] | None,
) -> ModelSpec:
    """The result's weights are unidentified."""
    outer = Fields(config)
    model = find_language_model(outer)
    inner = model.config
    cache_dtype, compute_dtype = _dtypes(outer, inner, dtype, kv_dtype)
    layer_types = read_layer_types(inner, model.family)
    spec = ModelSpec(
        name=name,
        model_type=str(outer.get("model_type") or inner.get("model_type")),
        num_layers=len(layer_types),
        groups=group_layers(inner, model.family, layer_types, compute_dtype),
        vocab_size=model.vocab_size,
        dtype=cache_dtype,
        compute_dtype=compute_dtype,
        placeholder_tokens=model.placeholder_tokens,
        speculative=speculative if isinstance(speculative, str) else _canonical(speculative),
        quantization=_canonical(
            outer.get("quantization_config") or inner.get("quantization_config")
        ),
        rope=_canonical(rope_settings(inner)),
        config_digest=hashlib.sha256(_canonical(config).encode()).hexdigest(),
        max_stable_tokens=max_stable_tokens(inner),
    )
    if spec.vocab_size is None:
        logger.warning("%s: the config gives no vocab_size, so media requests are not cached", name)
    return spec


def _dtypes(outer: Fields, inner: Fields, dtype: object, kv_dtype: object) -> tuple[str, str]:
    """The cache's type and the compute type."""
    compute, cache = (
        None if each in (None, "auto") else dtype_name(each) for each in (dtype, kv_dtype)
    )
    if compute and ELEMENT_BYTES[compute] == 1:
        if cache not in (None, compute):
            raise ModelError(f"dtype {compute} and kv_dtype {cache} both name the cache's type")
        compute, cache = None, compute
    if compute is None:
        named = (each.get(field) for each in (outer, inner) for field in ("dtype", "torch_dtype"))
        compute = dtype_name(next(filter(None, named), "float32"))
        if ELEMENT_BYTES[compute] == 1:
            raise ModelError(f"no model computes in the config's dtype, {compute}; pass dtype=")
    return cache or compute, compute


def _canonical(settings: object) -> str:
    if not settings:
        return ""
    return json.dumps(_essential(settings), sort_keys=True, separators=(",", ":"), default=str)


def _essential(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _essential(each) for key, each in value.items() if key not in _NO_EFFECT}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return [_essential(each) for each in value] if isinstance(value, list | tuple) else value
