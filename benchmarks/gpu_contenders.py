"""What the `gpu` benchmark times besides plain saves and loads."""

import threading
from dataclasses import replace
from importlib import import_module

import torch

from benchmarks.paged_engine import Engine, Prompt, wait
from benchmarks.race import BenchmarkError, Contender
from benchmarks.shapes import BLOCK_SIZE, VOCAB_SIZE, Shape
from kvcluster import Cluster, PagedKV, Request
from kvcluster.copy.engine_copy import copy_pages
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.host import HostMemory

_COMPARED_BYTES = 256 << 20


def page_kernel(source: Engine, target: Engine, shape: Shape) -> Contender:
    """One launch, from every other page of a pool into the target's scattered blocks."""
    num_bytes = 2 * len(source.ids) * shape.page_bytes
    memory = (
        DeviceMemory.allocate(num_bytes, source.cache.get_device())
        if source.cache.is_cuda
        else HostMemory.allocate(num_bytes)
    )
    offsets = range(0, num_bytes, 2 * shape.page_bytes)
    sources, targets = (list(each.cache.flatten(0, 1)) for each in (source, target))

    def prepare() -> None:
        copy_pages(memory, sources, offsets, source.ids, to_pool=True)
        target.clear()

    return Contender(
        lambda: copy_pages(memory, targets, offsets, target.ids, to_pool=False),
        prepare,
        lambda: target.matches(source),
    )


def pinned_copy(source: Engine, target: Engine, num_bytes: int) -> Contender:
    """One copy from page-locked memory, which is filled with what the source has now."""
    origin, destination = (
        each.cache.view(torch.int64).flatten()[: num_bytes // 8] for each in (source, target)
    )
    host = torch.empty(len(destination), dtype=torch.int64, pin_memory=destination.is_cuda)
    host.copy_(origin)

    def is_correct() -> bool:
        # On the device and in parts: comparing many GiB on the host would take seconds.
        parts = zip(
            *(each.split(_COMPARED_BYTES // 8) for each in (destination, host)), strict=True
        )
        return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in parts)

    return Contender(
        lambda: wait(destination.copy_(host, non_blocking=True)), target.clear, is_correct
    )


def fresh_load(
    cluster: Cluster, prompt: Prompt, engine: Engine, transport: str | None
) -> Contender:
    """Loads a prompt that was saved just before, in place of the last one."""
    loading = prompt.loading(engine, transport)

    def prepare() -> None:
        cluster.invalidate(salt=prompt.salt)  # so that the next save takes the same room
        prompt.save_anew()
        loading.prepare()

    return replace(loading, prepare=prepare)


def await_page_locks(engine: Engine) -> None:
    """A worker page-locks its host tier in the background, from its first request on."""
    with engine.worker.hold(Request([0] * (BLOCK_SIZE + 1), salt="first")):
        pass
    for thread in threading.enumerate():
        if thread.name == "kvcluster-lock":
            thread.join()


def fragment(cluster: Cluster, engine: Engine, num_pages: int) -> None:
    """Leaves every other page of a pool of twice `num_pages` free, so that a save is scattered."""
    first_block = PagedKV(engine.kv.layers, engine.ids[:1])
    for number in range(2 * num_pages):
        request = Request([number] * BLOCK_SIZE, salt="hole" if number % 2 else "wall")
        if not engine.worker.save(request, first_block):
            raise BenchmarkError("a page did not fit in the pool")
    cluster.invalidate(salt="hole")


def prefill(shape: Shape, num_tokens: int, device: torch.device) -> Contender:
    """transformers' Llama with random weights, and Llama-3.1-8B's proportions."""
    transformers, heads = import_module("transformers"), 4 * shape.kv_heads
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        num_attention_heads=heads,
        num_key_value_heads=shape.kv_heads,
        hidden_size=heads * shape.head_dim,
        intermediate_size=heads * shape.head_dim * 7 // 2,
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=num_tokens,
    )
    with device:
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(VOCAB_SIZE, (1, num_tokens))
    lengths: list[int] = []

    def run() -> None:
        with torch.inference_mode():
            output = model(tokens, use_cache=True)
        wait(output.last_hidden_state)
        lengths.append(output.past_key_values.get_seq_length())

    return Contender(run, lengths.clear, lambda: lengths == [num_tokens])
