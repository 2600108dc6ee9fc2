"""The check's vLLM step: two engines on two nodes share a tiny model's prefixes.

Run as `scripts/offline.sh python -m benchmarks.gpu_check_vllm DEVICE LOG_FOLDER`.
"""

import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import kvcluster
from benchmarks.apart import Apart
from benchmarks.race import BenchmarkError

_BLOCK = 32
_POOL_PAGES = 32
# The second is too long for a pool, so it is saved to the host tier and streams to the other node.
_PROMPT_BLOCKS = (10, 48)
_PATIENCE_S = 60
_INSIDE = {"lo", "sit0", "tunl0", "ip6tnl0"}  # a new namespace may have these tunnels, all down
_MODEL = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}

Answer = tuple[int, list[int], list[float]]
"""The number of cached tokens, the generated tokens, and their log-probabilities."""


class Engine:
    """It runs through `Apart`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._vllm = import_module("vllm")
        self._llm = self._vllm.LLM(**settings)

    def num_graphs(self) -> int:
        counter = import_module("vllm.compilation.counter").compilation_counter
        return int(counter.num_cudagraph_captured)

    def ask(self, prompt: list[int]) -> Answer:
        greedy = self._vllm.SamplingParams(
            temperature=0, max_tokens=8, logprobs=0, ignore_eos=True, detokenize=False
        )
        (output,) = self._llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
        (text,) = output.outputs
        logprobs = [each.logprob for step in text.logprobs for each in step.values()]
        return output.num_cached_tokens, list(text.token_ids), logprobs

    def forget(self) -> None:
        """Empties vLLM's own prefix cache, which it refuses until every save has ended."""

        def step_and_reset() -> bool:
            self._llm.llm_engine.step()
            return bool(self._llm.reset_prefix_cache())

        _wait_for("the saves to end", step_and_reset)

    def close(self) -> None:
        pass


def check(device: str, logs: Path) -> None:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    token_size = (
        2 * _MODEL["num_hidden_layers"] * _MODEL["num_key_value_heads"] * _MODEL["head_dim"]
    )
    pool_bytes = _POOL_PAGES * _BLOCK * token_size * dtype.itemsize
    config = {
        "pool": {"size": pool_bytes, "host_size": 16 * pool_bytes, "device": device},
        "cache": {"pull": "always"},  # a tiny model computes faster than any link
        "timeouts": {"index_s": 2, "call_s": 10},  # a busy machine is no outage
    }
    with ExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvcluster-model-"))
        _write_model(model)
        cluster = stack.enter_context(kvcluster.local(nodes=2, config=config))
        first, second = (
            stack.enter_context(_start(model, device, dtype, node, logs)) for node in (0, 1)
        )
        graphs = [engine.call("num_graphs") for engine in (first, second)]
        print(f"the engines have captured {graphs} CUDA graphs")
        _require(device != "cuda" or all(graphs), "an engine runs without CUDA graphs")
        _wait_for("both engines to attach", lambda: len(cluster.status()["workers"]) == 2)
        for num_blocks in _PROMPT_BLOCKS:
            _share_a_prompt(first, second, num_blocks * _BLOCK)


def _share_a_prompt(first: Apart, second: Apart, num_tokens: int) -> None:
    rng = random.Random(num_tokens)
    prefix, other_prefix, end = (
        rng.choices(range(_MODEL["vocab_size"]), k=count) for count in (num_tokens, num_tokens, 5)
    )
    prompt = prefix + end
    cold, own = first.call("ask", prompt), first.call("ask", prompt)
    first.call("forget")
    # A prefill that is cut elsewhere rounds differently, so these are compared with `own`.
    loaded = {"the first engine": first.call("ask", prompt)}
    loaded["the second engine"] = second.call("ask", prompt)
    for name, answer in {"cold": cold, "from vLLM's own cache": own, **loaded}.items():
        print(f"{name}: {answer}")
    _require((cold[0], own[0]) == (0, num_tokens), "vLLM's own cache did not miss and then hit")
    for name, answer in loaded.items():
        _require(answer[0] == num_tokens, f"{name} loaded {answer[0]} of {num_tokens} tokens")
        _require(answer == own, f"{name} answered differently after its load")
    unlike = second.call("ask", other_prefix + end)
    _require(unlike[1] != own[1], "the answer does not depend on the prefix, so it proves nothing")
    second.call("forget")


def _write_model(folder: str) -> None:
    transformers = import_module("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_MODEL, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _start(model: str, device: str, dtype: torch.dtype, node: int, logs: Path) -> Apart:
    settings = {
        "model": model,
        "dtype": str(dtype).removeprefix("torch."),
        "enforce_eager": device != "cuda",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "block_size": _BLOCK,
        "max_model_len": _MODEL["max_position_embeddings"],
        "max_num_batched_tokens": 8 * _BLOCK,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.03,  # vLLM refuses to start if less than this is free
        "kv_transfer_config": {
            "kv_connector": "KVClusterConnector",
            "kv_connector_module_path": "kvcluster.engines.vllm",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"name": f"engine-{node}", "node": node},
        },
    }
    log, env = logs / f"vllm-engine-{node}.log", os.environ | _VARIABLES
    return Apart("benchmarks.gpu_check_vllm.Engine", (settings,), log, env=env)


def _wait_for(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        _require(time.monotonic() < deadline, f"waited {_PATIENCE_S} s for {what}")
        time.sleep(0.02)


def _require(condition: bool, failure: str) -> None:
    if not condition:
        raise BenchmarkError(failure)


if __name__ == "__main__":
    outside = {name for _, name in socket.if_nameindex()} - _INSIDE
    _require(not outside, "vLLM would listen on outside addresses; run this in scripts/offline.sh")
    check(sys.argv[1], Path(sys.argv[2]))
