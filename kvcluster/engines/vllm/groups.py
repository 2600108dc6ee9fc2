"""What each of vLLM's KV cache groups keeps, as both halves of the connector see it."""

from dataclasses import dataclass
from typing import Any, Literal

from kvcluster.engines.vllm.options import Options
from kvcluster.errors import ConfigError

Kind = Literal["full", "window", "mla", "state"]

# By exact class: a subclass may keep something else.
_KINDS: dict[str, Kind] = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "mla",
    "SlidingWindowSpec": "window",
    "MambaSpec": "state",
}


@dataclass(frozen=True)
class CacheGroup:
    kind: Kind
    window: int | None
    specs: dict[str, Any]
    """By layer name."""


def read_groups(
    vllm_config: Any, kv_cache_config: Any, options: Options
) -> tuple[int, list[CacheGroup]]:
    """The block size and the groups. Raises `ConfigError`, naming what cannot be served."""
    groups = [_read_group(vllm_config, group) for group in kv_cache_config.kv_cache_groups]
    sizes = {spec.block_size for group in groups for spec in group.specs.values()}
    if len(sizes) != 1:
        raise ConfigError(
            f"kvcluster needs one block_size for all KV cache groups, not {sorted(sizes)}"
        )
    if options.layer_wise and (len(groups) > 1 or groups[0].kind not in ("full", "mla")):
        raise ConfigError(
            "layer_wise needs a model with only full attention: "
            "vLLM cannot recompute others after a failed load"
        )
    return sizes.pop(), groups


def _read_group(vllm_config: Any, group: Any) -> CacheGroup:
    spec = group.kv_cache_spec
    each_layer = getattr(spec, "kv_cache_specs", {})
    specs = {name: each_layer.get(name, spec) for name in group.layer_names}
    if group.host_resident or group.is_eagle_group or not group.enable_kv_transfer:
        raise ConfigError(f"the KV cache group of {group.layer_names[0]} cannot be transferred")
    found = {_read_spec(vllm_config, each) for each in specs.values()}
    if len(found) != 1:
        raise ConfigError(f"the KV cache group of {group.layer_names[0]} mixes kinds of layer")
    return CacheGroup(*found.pop(), specs)


def _read_spec(vllm_config: Any, spec: Any) -> tuple[Kind, int | None]:
    kind = _KINDS.get(type(spec).__name__)
    if kind is None:
        raise ConfigError(
            f"the kvcluster connector does not serve KV caches of {type(spec).__name__}"
        )
    if getattr(spec, "non_causal", False):
        raise ConfigError("the kvcluster connector does not serve non-causal attention")
    if kind == "state" and spec.mamba_cache_mode != "align":
        raise ConfigError(
            'recurrent state needs enable_prefix_caching and mamba_cache_mode "align"'
        )
    if kind == "state" and vllm_config.speculative_config:
        raise ConfigError(
            "the kvcluster connector does not serve speculative_config with recurrent state"
        )
    return kind, spec.sliding_window if kind == "window" else None
