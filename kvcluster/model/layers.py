"""Sorts a language model's layers into groups."""

from collections.abc import Iterator
from dataclasses import replace

from kvcluster.errors import ModelError
from kvcluster.model.families import Family
from kvcluster.model.fields import Fields
from kvcluster.model.groups import LayerGroup
from kvcluster.model.patterns import (
    CHUNKED,
    FULL,
    HYBRID,
    INDEXED,
    LINEAR,
    SLIDING,
    SYNONYMS,
    UNCACHED,
)

# A chunk never reaches further back than a window of its size, and is cached as one.
_WINDOW_FIELDS = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}
_KIND_ORDER = ("full", "mla", "window", "state")


def read_layer_types(config: Fields, family: Family) -> list[str]:
    listed = config.items("layer_types") or family.pattern(config)
    layer_types = [SYNONYMS.get(str(each), str(each)) for each in listed]
    if unknown := sorted(set(layer_types) - set(family.layer_types)):
        raise ModelError(
            f"layer_types holds {unknown[0]!r}, whose cache cannot be described for "
            f"{config.get('model_type')}; expected {', '.join(family.layer_types)}"
        )
    num_layers = config.optional_count("num_hidden_layers")
    if num_layers not in (None, len(layer_types)):
        raise ModelError(
            f"num_hidden_layers is {num_layers}, but {len(layer_types)} layer_types are given"
        )
    if config.get("model_type") == "gemma4_text":
        layer_types[-1] = FULL  # whatever the config lists
    return layer_types


def group_layers(
    config: Fields, family: Family, layer_types: list[str], compute_dtype: str
) -> tuple[LayerGroup, ...]:
    """Full attention and MLA come first, then windows, then states."""
    overrides = _overrides(config)
    members: dict[LayerGroup, list[int]] = {}
    for layer, layer_type in enumerate(layer_types):
        own = config.replacing(overrides.get(layer, {}))
        seen = family.quirk(own, layer, layer_type) if family.quirk else own
        if seen is not None and layer_type != UNCACHED:
            for shape in _cached_by(seen, family, layer_type, compute_dtype):
                members.setdefault(shape, []).append(layer)
    if not members:
        raise ModelError("no layer caches anything")
    groups = (replace(shape, layers=tuple(layers)) for shape, layers in members.items())
    return tuple(sorted(groups, key=lambda group: _KIND_ORDER.index(group.kind)))


def _overrides(config: Fields) -> dict[int, dict[str, object]]:
    section = config.section("per_layer_config")
    if not all(str(layer).isdecimal() for layer in section.values):
        raise ModelError("per_layer_config must be keyed by layer numbers")
    overrides = {int(layer): dict(section.section(layer).values) for layer in section.values}
    if any(each.get("skip") for each in overrides.values()):
        raise ModelError("per_layer_config skips parts of layers, which cannot be described")
    return overrides


def _cached_by(config: Fields, family: Family, layer_type: str, dtype: str) -> Iterator[LayerGroup]:
    if layer_type != LINEAR:
        yield _latent(config) if family.latent else _attention(config, layer_type)
    if layer_type == INDEXED and (width := config.optional_count("index_head_dim")):
        yield LayerGroup(kind="mla", layers=(), head_dim=width, indexer=True)
    if layer_type in (LINEAR, HYBRID) and family.mixer:
        yield LayerGroup(kind="state", layers=(), states=family.mixer(config, dtype))


def _latent(config: Fields) -> LayerGroup:
    return LayerGroup(
        kind="mla",
        layers=(),
        head_dim=config.count("kv_lora_rank"),
        v_head_dim=config.count("qk_rope_head_dim"),
    )


def _attention(config: Fields, layer_type: str) -> LayerGroup:
    heads = config.count("num_attention_heads")
    kv_heads = config.optional_count("num_key_value_heads") or heads
    head_dim = config.optional_count("head_dim") or config.count("hidden_size", heads) // heads
    window = config.count(_WINDOW_FIELDS[layer_type]) if layer_type in _WINDOW_FIELDS else None
    return LayerGroup(
        kind="window" if window else "full",
        layers=(),
        window=window,
        kv_heads=kv_heads,
        head_dim=head_dim,
        v_head_dim=config.optional_count("cached_value_dim") or head_dim,
    )
