"""The command demo: one node reads a long text, and another answers about it without reading."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kvcluster.cli.demo_prompts import ANSWER_TOKENS, QUESTIONS, build_prompts
from kvcluster.config.schema import DEFAULT_BLOCK_SIZE
from kvcluster.deploy.entry import local
from kvcluster.engines.transformers import CachedModel, attach
from kvcluster.errors import KVClusterError, ModelError, one_line
from kvcluster.model.spec import ModelSpec
from kvcluster.pool.layout import PageLayout

_NODES = 2
_CPU_WARM_UP_TOKENS = 96
_NCCL_JOIN_S = 15.0


@dataclass(frozen=True)
class _Answer:
    tokens: list[int]
    ttft_ms: float


class _FirstTokenTimer:
    """A streamer. `generate` puts the prompt, then each token once it is on the host."""

    def __init__(self) -> None:
        self._times = [time.perf_counter()]

    def put(self, _: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        self.ttft_ms = 1000 * (self._times[2] - self._times[0])


def demo(name: str, as_json: bool) -> None:
    # From the config alone, so that an unusable model is refused before its weights download.
    spec = ModelSpec.from_hf(name, dtype="float32", weights="demo")
    _progress(f"Loading {name}")
    tokenizer, model = _load(name)
    first, second = build_prompts(tokenizer, model.config.max_position_embeddings)
    _progress(f"Starting {_NODES} Ray nodes and the index")
    with (
        local(spec, nodes=_NODES, config={"pool": _tier_sizes(spec, first)}) as cluster,
        attach(cluster, model, name="a", node=0) as a,
        attach(cluster, model, name="b", node=1) as b,
    ):
        state = cluster.status()
        _progress("Warming up")
        _warm_up(model, a, b, first, on_gpus=all(shard["gpu"] for shard in state["shards"]))
        _progress(f"Node 0 reads {len(first):,} tokens and answers the first question")
        read = _ask(a.generate, model, first)
        _progress("Node 1 pulls that prefix and answers the second")
        warm = _ask(b.generate, model, second)
        reuse, counts = b.last_reuse, b.stats()
        _progress("Answering the second again with no cache, to compare")
        cold = _ask(model.generate, model, second)
    report = {
        "model": name,
        "device": model.device.type,
        "nodes": len({shard["node_id"] for shard in state["shards"]}),
        "index": state["index"],
        "transport": "+".join(sorted(reuse.pulled_bytes)) or None,
        "prompt_tokens": len(second),
        "reused_tokens": reuse.tokens,
        "pulled_bytes": sum(reuse.pulled_bytes.values()),
        "pool_bytes": state["shards"][0]["pool_bytes"],
        "cold_ttft_ms": round(cold.ttft_ms, 1),
        "warm_ttft_ms": round(warm.ttft_ms, 1),
        "same_output": warm.tokens == cold.tokens,
        "questions": QUESTIONS,
        "answers": [tokenizer.decode(x.tokens, skip_special_tokens=True) for x in (read, warm)],
    }
    print(json.dumps(report) if as_json else _as_text(report))
    if not report["same_output"]:
        raise KVClusterError("the output differs from that of the run with no cache")
    if not reuse.tokens:
        raise KVClusterError(f"node 1 reused nothing; its counters are {counts}")


def _load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # float32 on a GPU too: in half precision, rounding alone can change a greedy answer.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except Exception as error:
        raise ModelError(f"cannot load {name!r}: {one_line(error)[:300]}") from error
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu")


def _tier_sizes(spec: ModelSpec, prompt: list[int]) -> dict[str, int]:
    """As beside a real engine, the pool is far smaller than the prompt: it has room for a fifth.
    The host tier has half as much again as the prompt, so that it spills none of it."""
    layout, num_blocks = PageLayout.of(spec, DEFAULT_BLOCK_SIZE), len(prompt) // DEFAULT_BLOCK_SIZE

    def room_for(count: int) -> int:
        return sum(
            # States are kept at a few boundaries only, and each tier needs a few pages of its own.
            (8 + (count // 64 if group.kind == "state" else count)) * layout.page_bytes(n)
            for n, group in enumerate(layout.groups)
        )

    return {"size": room_for(num_blocks // 5), "host_size": room_for(num_blocks * 3 // 2)}


def _warm_up(model: Any, a: CachedModel, b: CachedModel, prompt: list[int], on_gpus: bool) -> None:
    """Runs every step that will be timed. Salts keep what it saves from being a hit later."""
    if model.device.type == "cpu":
        prompt = prompt[:_CPU_WARM_UP_TOKENS]
    deadline = time.monotonic() + _NCCL_JOIN_S
    while True:
        salt = f"warm-up {time.monotonic_ns()}"
        for cached in (a, b):
            _ask(cached.generate, model, prompt, salt=salt, max_new_tokens=2)
        # Between GPUs the first pull starts the NCCL link, and TCP serves until it has joined.
        if not on_gpus or "nccl" in b.last_reuse.pulled_bytes or time.monotonic() > deadline:
            return


def _ask(generate: Callable[..., Any], model: Any, prompt: list[int], **options: Any) -> _Answer:
    ids = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "use_cache": True} | options
    timer = _FirstTokenTimer()
    output = generate(ids, attention_mask=torch.ones_like(ids), streamer=timer, **options)
    return _Answer(output[0, len(prompt) :].tolist(), timer.ttft_ms)


def _progress(step: str) -> None:
    print(f"{step} ...", file=sys.stderr, flush=True)


def _as_text(report: dict[str, Any]) -> str:
    lines = []
    for node, (question, answer) in enumerate(zip(QUESTIONS, report["answers"], strict=True)):
        lines += ["", f"Node {node}: {question}", f"  {' '.join(answer.split())}"]
    cold, warm = report["cold_ttft_ms"], report["warm_ttft_ms"]
    rows = {
        "Cluster": f"{report['nodes']} Ray nodes, {report['index']} index, {report['device']}",
        "Tokens reused": f"{report['reused_tokens']:,} of {report['prompt_tokens']:,}",
        "Transport": f"{report['transport']}, {report['pulled_bytes'] / 2**20:.1f} MiB",
        "Each node's pool": f"{report['pool_bytes'] / 2**20:.1f} MiB, over a host tier",
        "First token, cold": f"{cold:,.0f} ms",
        "First token, warm": f"{warm:,.0f} ms ({cold / warm:.1f}x as fast)",
        "Same as no cache": "yes" if report["same_output"] else "NO",
    }
    return "\n".join([*lines, "", *(f"{label:<19}{value}" for label, value in rows.items())])
