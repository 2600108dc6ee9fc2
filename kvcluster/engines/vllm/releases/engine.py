"""The parts of vLLM's engine that the connector reads, in one form for every release."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
import vllm
from packaging.version import Version

RELEASE = Version(vllm.__version__).release[:2]
IS_TESTED = (0, 32) <= RELEASE <= (0, 36)
TESTED = "0.32 to 0.36"

# Before 0.35, a layer's spec implies its manager and holds that manager's parameters.
_MANAGERS = {
    "FullAttentionSpec": "FullAttentionManager",
    "MLAAttentionSpec": "FullAttentionManager",
    "SlidingWindowSpec": "SlidingWindowManager",
    "SlidingWindowMLASpec": "SlidingWindowManager",
    "ChunkedLocalAttentionSpec": "ChunkedLocalAttentionManager",
    "MambaSpec": "MambaManager",
}
_PARAMETERS = ("sliding_window", "extra_retained_tokens", "attention_chunk_size", "non_causal")


@dataclass(frozen=True)
class EngineGroup:
    """One of vLLM's KV cache groups: layers that share a block table."""

    manager: str
    """The name of the class that decides which blocks a request keeps."""
    parameters: Mapping[str, Any]
    block_size: int
    is_dcp_sharded: bool
    specs: Mapping[str, Any]
    """By layer name. Under pipeline parallelism, a stage may have none."""


def read_group(group: Any) -> EngineGroup:
    if RELEASE >= (0, 35):
        manager, parameters = group.manager_cls.__name__, asdict(group.manager_config.params)
        specs = dict(group.kv_cache_specs)
        return EngineGroup(manager, parameters, group.block_size, group.dcp_sharded, specs)
    each_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    spec = next(iter(each_layer.values()), group.kv_cache_spec)
    specs = {name: each_layer.get(name, spec) for name in group.layer_names}
    classes = {type(each).__name__ for each in (spec, *specs.values())}
    manager = " with ".join(sorted({_MANAGERS.get(name, name) for name in classes}))
    parameters = {name: getattr(spec, name) for name in _PARAMETERS if hasattr(spec, name)}
    parameters["enable_prefix_caching"] = getattr(spec, "mamba_cache_mode", None) == "align"
    return EngineGroup(manager, parameters, spec.block_size, spec.dcp_sharded, specs)


class CachePart(NamedTuple):
    """A layer's KV cache, or one of its components, such as a convolution's state."""

    name: str
    tensor: torch.Tensor
    max_shares: int | None
    """Beyond so many ranks, neighbours hold the same bytes."""
    has_heads: bool
    """Tensor parallelism divides the tensor's second axis."""


def cache_parts(spec: Any, cache: torch.Tensor, name: str = "") -> Iterator[CachePart]:
    limit = 1 if getattr(spec, "tp_replicated", False) else getattr(spec, "max_tp_shards", None)
    if RELEASE < (0, 36):
        yield CachePart(name, cache, limit, has_heads=False)
    elif hasattr(spec, "components"):
        views = spec.split(cache.view(torch.uint8)).values()
        for (inner, component), view in zip(spec.components.items(), views, strict=True):
            for part in cache_parts(component, view, f"{name}/{inner}"):
                yield part._replace(max_shares=limit or part.max_shares)
    else:
        for inner, view in spec.slice_for_tp_transfer(cache).items():
            yield CachePart(f"{name}/{inner}", view, limit, has_heads=True)


def skips_loads(request: Any) -> bool:
    """Whether vLLM would ignore a hit, as for the prompt's log-probabilities."""
    if RELEASE >= (0, 34):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def lookahead(vllm_config: Any) -> int:
    """How many tokens after a block the draft model's KV in it depends on."""
    if RELEASE >= (0, 35):
        return int(vllm_config.num_hash_lookahead_tokens)
    return int(vllm_config.num_prefill_lookahead_tokens)


def draft_obstacle(vllm_config: Any, *, is_resolved: bool) -> str | None:
    """Returns what would help, if vLLM's own prefix cache ignores a draft's look-ahead.

    It could then give a request another prompt's draft KV, which the connector would store.
    `is_resolved` says that vLLM has finished building the config.
    """
    if RELEASE >= (0, 35) or not lookahead(vllm_config):
        return None
    if RELEASE < (0, 34):
        return "use vLLM 0.34 or later"
    draft = vllm_config.speculative_config
    for name in ("disable_lookahead_block_hashes", "disable_eagle_block_drop"):
        if getattr(draft, name) and draft.needs_eagle_block_drop():
            return f"remove {name} from --speculative-config"
    if is_resolved and draft.needs_eagle_block_drop() and not vllm_config.num_hash_lookahead_tokens:
        return "use vLLM 0.35 or later, or remove the other connectors"
    return None


def has_sliding_context_draft(vllm_config: Any) -> bool:
    """Such drafts, as DFlash and DSpark, keep their window under a manager of their own."""
    draft = vllm_config.speculative_config
    if RELEASE < (0, 36) or not draft or not draft.draft_model_config:
        return False
    layer_types = getattr(draft.draft_model_config.hf_config, "layer_types", None) or ()
    return (
        "sliding_attention" in layer_types
        and not vllm_config.scheduler_config.disable_hybrid_kv_cache_manager
        and draft.speculator_config.projects_context_kv
    )
