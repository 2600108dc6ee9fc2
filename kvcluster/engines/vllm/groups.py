"""What each of vLLM's KV cache groups keeps, as both halves of the connector see it.

The cluster keys blocks of the scheduler's size. A group may have shorter blocks, which are then
the sub-blocks of one page. A page keeps only those that a hit at its end can read:

    tokens      0               256             512
    full        [       a       ][       b       ]      pages (a), (b)
    window 100  [ . | . | c | d ][ . | . | e | f ]      pages (c, d), (e, f)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvcluster.engines.vllm.refusals import STATE_NEEDS_CACHING
from kvcluster.engines.vllm.releases.engine import EngineGroup, read_group
from kvcluster.errors import ConfigError
from kvcluster.pool.parts import window_tail
from kvcluster.store.hits import needed

Kind = Literal["full", "window", "state"]


@dataclass(frozen=True, kw_only=True)
class CacheGroup:
    number: int
    """Among vLLM's groups."""
    kind: Kind
    window: int | None
    is_chunked: bool
    stride: int
    """How many of its blocks one of the scheduler's spans."""
    sub_blocks: int
    """How many of those, the last ones, a page keeps."""
    is_dcp_sharded: bool
    policy: str
    """The manager and its parameters, which decide what the blocks hold."""
    specs: Mapping[str, Any]
    """By layer name, for this pipeline stage."""

    def page_ids(self, table: Sequence[int], num_pages: int, null_id: int) -> list[int | None]:
        """Returns, from its block table, the sub-blocks of each page in turn."""
        size = num_pages * self.stride
        ids = [None if each == null_id else each for each in table[:size]]
        ids += [None] * (size - len(ids))
        if self.sub_blocks == self.stride:
            return ids
        ends = range(self.stride, size + 1, self.stride)
        return [each for end in ends for each in ids[end - self.sub_blocks : end]]

    def tails_only(
        self, ids: list[int | None], block_size: int, boundaries: Sequence[int], interval: int
    ) -> list[int | None]:
        """Returns `page_ids` with only the pages of a window that a hit needs at these boundaries,
        or at a multiple of `interval` blocks."""
        if self.window is None:
            return ids
        tail = window_tail(self.window, block_size, is_chunked=self.is_chunked)
        ends = *boundaries, *range(interval, len(ids) // self.sub_blocks + 1, interval)
        kept = {page for end in ends for page in needed(tail, end)}
        return [each if n // self.sub_blocks in kept else None for n, each in enumerate(ids)]


def scheduler_block_size(vllm_config: Any, kv_cache_config: Any) -> int:
    """Returns the least number of tokens at which every group's blocks end."""
    groups = map(read_group, kv_cache_config.kv_cache_groups)
    return math.lcm(*(_span(vllm_config, group) for group in groups))


def read_groups(vllm_config: Any, kv_cache_config: Any) -> list[CacheGroup]:
    """Leaves out the groups that vLLM rebuilds after a hit. Raises `ConfigError` for one that
    cannot be served."""
    block_size, groups = scheduler_block_size(vllm_config, kv_cache_config), []
    for number in kv_cache_config.prefix_cacheable_group_ids:
        group = read_group(kv_cache_config.kv_cache_groups[number])
        kind, window, is_chunked = _classify(group, block_size)
        span = _span(vllm_config, group)
        stride = sub_blocks = block_size // span
        if kind == "state":
            sub_blocks = 1
        elif window and not is_chunked:
            sub_blocks = min(stride, max(math.ceil((window - 1) / span), 1))
        groups.append(
            CacheGroup(
                number=number,
                kind=kind,
                window=window,
                is_chunked=is_chunked,
                stride=stride,
                sub_blocks=sub_blocks,
                is_dcp_sharded=span > group.block_size,
                policy=f"{group.manager} {sorted(group.parameters.items())}",
                specs=group.specs,
            )
        )
    if not groups:
        raise ConfigError("this model has no KV to cache: remove --kv-transfer-config")
    return groups


def _span(vllm_config: Any, group: EngineGroup) -> int:
    """Under decode context parallelism, the ranks share out the tokens of a longer block."""
    width: int = vllm_config.parallel_config.decode_context_parallel_size
    return group.block_size * (width if group.is_dcp_sharded else 1)


def _classify(group: EngineGroup, block_size: int) -> tuple[Kind, int | None, bool]:
    """By the manager's exact class, since a subclass may keep other blocks."""
    parameters, remedy = group.parameters, "add --disable-hybrid-kv-cache-manager"
    if parameters.get("non_causal"):
        raise ConfigError("non-causal attention cannot be cached: remove --kv-transfer-config")
    match group.manager:
        case "FullAttentionManager":
            return "full", None, False
        case "SlidingWindowManager":
            extra = parameters["extra_retained_tokens"]
            return "window", parameters["sliding_window"] + extra, False
        case "ChunkedLocalAttentionManager" if parameters["attention_chunk_size"] % block_size:
            remedy = f"set a --block-size that divides {parameters['attention_chunk_size']}"
        case "ChunkedLocalAttentionManager":
            return "window", parameters["attention_chunk_size"], True
        case "MambaManager" if parameters["enable_prefix_caching"]:
            return "state", None, False
        case "MambaManager":
            remedy = STATE_NEEDS_CACHING
        case name if "SlidingWindow" not in name:
            remedy = "remove --kv-transfer-config"
    raise ConfigError(f"the kvcluster connector does not serve this {group.manager}: {remedy}")
