"""A model's RoPE settings, and the length past which they depend on the final length."""

from collections.abc import Mapping
from typing import Any

from kvcluster.errors import ModelError
from kvcluster.model.fields import Fields

_FIXED_TYPES = ("default", "deepseek_yarn", "linear", "llama3", "mrope", "proportional", "yarn")
_ORIGINAL = "original_max_position_embeddings"
_OLDER_FIELDS = (
    "partial_rotary_factor",
    "rope_interleave",
    "rope_local_base_freq",
    "rotary_dim",
    "rotary_emb_base",
    "rotary_pct",
    "swa_rope_theta",
)


def rope_settings(config: Fields) -> dict[str, Any]:
    """As the config gives them, with a section per layer type where it has those."""
    settings = {"rope_theta": config.get("rope_theta")}
    settings |= {name: config.get(name) for name in _OLDER_FIELDS if config.get(name) is not None}
    for name in ("rope_parameters", "rope_scaling"):
        settings |= config.section(name).values
    return settings


def max_stable_tokens(config: Fields) -> int | None:
    settings = rope_settings(config)
    sections = [settings, *(each for each in settings.values() if isinstance(each, Mapping))]
    limits = [limit for each in sections if (limit := _limit(config, Fields(each)))]
    # At the limit itself, transformers may keep the frequencies of an earlier, longer call.
    return min(limits) - 1 if limits else None


def _limit(config: Fields, rope: Fields) -> int | None:
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type == "dynamic":
        return config.count("max_position_embeddings")
    # Early Phi-3 configs call LongRoPE "su" or "yarn". PhiMoE switches its scale under any name.
    switches = rope.get("long_factor") or rope.get("long_mscale")
    if switches or rope_type in ("longrope", "su"):
        given = [limit for each in (rope, config) if (limit := each.optional_count(_ORIGINAL))]
        return min(given) if given else config.count("max_position_embeddings")
    if rope_type not in _FIXED_TYPES:
        raise ModelError(f"rope_type {rope_type!r} is unknown, and may vary with the final length")
    return None
