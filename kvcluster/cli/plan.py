"""The plan command: what a model caches, what fits a pool, and what a shard takes of a GPU."""

import json
from bisect import bisect_right
from typing import Any

from rich.console import Console
from rich.table import Table

from kvcluster.config.schema import Config, PoolConfig, TransferConfig
from kvcluster.config.sizes import format_size, parse_size
from kvcluster.errors import ConfigError
from kvcluster.model.groups import LayerGroup
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.parts import window_blocks
from kvcluster.shard.media import gpu_transfer_bytes
from kvcluster.transport.nccl.cupy_fabric import LINK_BYTES

CONTEXT_BYTES = 768 << 20
"""An allowance for one process's CUDA context, which varies with the GPU and the driver."""


def run(
    model: str,
    *,
    tp: int,
    dtype: str | None,
    pool: str | None,
    block_size: int,
    prompt_tokens: int,
    gpu: str | None,
    as_json: bool,
) -> None:
    pool_bytes = PoolConfig().size if pool is None else size_option("--pool", pool)
    footprint = None if gpu is None else _footprint(pool_bytes, size_option("--gpu", gpu))
    spec = ModelSpec.from_hf(model, dtype=dtype, read_weights=False)
    groups = [group.for_rank(tp) for group in spec.groups]
    prompt_blocks = max(prompt_tokens // block_size, 1)
    report = {
        "vocab_size": spec.vocab_size,
        "groups": [
            {
                "kind": group.kind,
                "layers": len(group.layers),
                "window": group.window,
                "entry_bytes": group.entry_bytes(spec.dtype),
            }
            for group in groups
        ],
        "tokens": tokens_that_fit(groups, spec.dtype, pool_bytes, block_size, prompt_blocks),
        "tokens_resumable_at_every_block": tokens_that_fit(
            groups, spec.dtype, pool_bytes, block_size, 1
        ),
        "prompt_tokens": prompt_blocks * block_size,
        "pool_bytes": pool_bytes,
        "block_size": block_size,
        "tp": tp,
        "dtype": spec.dtype,
        "gpu": footprint,
    }
    if as_json:
        print(json.dumps(report))
        return
    _show_groups(spec, tp)
    _show_capacity(report)
    if footprint:
        _show_footprint(footprint, pool_bytes)


def size_option(option: str, text: str) -> int:
    try:
        num_bytes = parse_size(text)
    except ConfigError as error:
        raise ConfigError(f"{option}: {error}") from None
    if num_bytes < 1:
        raise ConfigError(f"{option} must be more than zero")
    return num_bytes


def tokens_that_fit(
    groups: list[LayerGroup], dtype: str, pool_bytes: int, block_size: int, prompt_blocks: int
) -> int:
    """In unrelated prompts that each resume at their end, with a shorter one in what is left."""

    def prompt_bytes(num_blocks: int) -> int:
        return sum(
            _num_entries(group, num_blocks, block_size) * group.entry_bytes(dtype)
            for group in groups
        )

    num_prompts, spare_bytes = divmod(pool_bytes, prompt_bytes(prompt_blocks))
    more_blocks = bisect_right(range(1, prompt_blocks), spare_bytes, key=prompt_bytes)
    return (num_prompts * prompt_blocks + more_blocks) * block_size


def _num_entries(group: LayerGroup, num_blocks: int, block_size: int) -> int:
    if group.kind == "state":
        return 1
    if group.window:
        num_blocks = min(num_blocks, max(window_blocks(group.window, block_size), 1))
    return num_blocks * block_size


def _footprint(pool_bytes: int, gpu_bytes: int) -> dict[str, Any]:
    num_links = TransferConfig().max_nccl_links
    transfer_bytes = gpu_transfer_bytes(Config(pool=PoolConfig(size=pool_bytes)))
    shard_bytes = pool_bytes + CONTEXT_BYTES + transfer_bytes
    # vLLM compares its claim with what is free once its own context exists.
    percent = 100 * (gpu_bytes - shard_bytes - CONTEXT_BYTES) // gpu_bytes
    if percent < 1:
        raise ConfigError(
            f"a shard with a pool of {format_size(pool_bytes)} takes about "
            f"{format_size(shard_bytes)}, which leaves no engine room on a GPU of "
            f"{format_size(gpu_bytes)}"
        )
    return {
        "gpu_bytes": gpu_bytes,
        "estimated_context_bytes": CONTEXT_BYTES,
        "nccl_links": num_links,
        "estimated_links_bytes": num_links * LINK_BYTES,
        "buffer_bytes": transfer_bytes - num_links * LINK_BYTES,
        "estimated_shard_bytes": shard_bytes,
        "vllm_memory_fraction": percent / 100,
    }


def _show_groups(spec: ModelSpec, tp: int) -> None:
    vocabulary = f"{spec.vocab_size:,}" if spec.vocab_size else "unknown"
    print(f"{spec.name}: {spec.model_type}, {spec.num_layers} layers, vocabulary {vocabulary}")
    print(f"One rank of {tp}, with a {spec.dtype} cache:\n")
    table = Table("Kind", box=None, pad_edge=False)
    for heading in ("Layers", "Window", "Bytes", "Size", "Per", "Distinct slices"):
        table.add_column(heading, justify="right")
    for group in spec.groups:
        entry_bytes = group.for_rank(tp).entry_bytes(spec.dtype)
        table.add_row(
            "mla (indexer)" if group.indexer else group.kind,
            str(len(group.layers)),
            f"{group.window:,}" if group.window else "-",
            f"{entry_bytes:,}",
            format_size(entry_bytes),
            "state" if group.kind == "state" else "token",
            str(group.num_shares(tp)),
        )
    Console(highlight=False, width=100).print(table)


def _show_capacity(report: dict[str, Any]) -> None:
    print(
        f"\nA pool of {format_size(report['pool_bytes'])} on each rank holds about "
        f"{report['tokens']:,} tokens, in blocks of {report['block_size']}."
    )
    kinds = {group["kind"] for group in report["groups"]}
    extras = {"window": "only its last window in window layers", "state": "one state"}
    if kept := [text for kind, text in extras.items() if kind in kinds]:
        print(
            f"That assumes prompts of {report['prompt_tokens']:,} tokens (--prompt-tokens), "
            f"each keeping {' and '.join(kept)}.\n"
            f"To resume at every block, it holds {report['tokens_resumable_at_every_block']:,}."
        )


def _show_footprint(gpu: dict[str, Any], pool_bytes: int) -> None:
    print(f"\nA shard on a GPU of {format_size(gpu['gpu_bytes'])}:")
    for label, num_bytes in (
        ("Pool", pool_bytes),
        ("CUDA context (estimate)", gpu["estimated_context_bytes"]),
        (f"{gpu['nccl_links']} NCCL links (estimate)", gpu["estimated_links_bytes"]),
        ("Window and NCCL ring", gpu["buffer_bytes"]),
        ("Total (estimate)", gpu["estimated_shard_bytes"]),
    ):
        print(f"  {label:<26}{format_size(num_bytes):>10}")
    print(f"Start vLLM with --gpu-memory-utilization {gpu['vllm_memory_fraction']:.2f} or less.")
