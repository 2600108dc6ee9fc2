"""Whole `save` and `load` calls, from hashing to the last byte in an engine's paged tensors."""

import contextlib
import importlib.util
import sys
import time
import uuid
from typing import Annotated, Literal

import torch
import typer

import kvcluster
from benchmarks.bare_links import bare_nccl, raw_tcp
from benchmarks.race import BenchmarkError, Contender, Figure, Rounds, race
from benchmarks.report import Report
from kvcluster import ModelSpec, PagedKV, Request, Worker
from kvcluster.cli.main import Json
from kvcluster.config.sizes import format_size, parse_size
from kvcluster.errors import ConfigError

_BLOCK = 16
_VOCABULARY = 128_256
_LARGE_PAGE = 2 << 20
# A ratio's suffix, and the layers, KV heads and head size of its model. The first is Llama-3.1-8B.
_SHAPES = {"": (32, 8, 128), "_64k": (8, 2, 64)}
_JOIN_S = 120


class Engine:
    """A worker, and a paged cache in which a request's blocks are scattered."""

    def __init__(self, worker: Worker, num_pages: int, seed: int) -> None:
        self.worker = worker
        layers = worker.empty_kv(_BLOCK)
        block, num_blocks = layers[0][0], num_pages + num_pages // 4
        self.cache = block.new_zeros(len(layers), 2, num_blocks, *block.shape)
        generator = torch.Generator().manual_seed(seed)
        self._ids = torch.randperm(num_blocks, generator=generator)[:num_pages].tolist()
        self.kv = PagedKV([tuple(layer) for layer in self.cache], self._ids)

    def clear(self) -> None:
        self.cache.zero_()
        _wait(self.cache)

    def matches(self, other: "Engine") -> bool:
        return all(
            torch.equal(ours[:, self._ids], theirs[:, other._ids].to(ours.device))
            for ours, theirs in zip(
                self.cache.view(torch.int64), other.cache.view(torch.int64), strict=True
            )
        )


class Prompt:
    """The request that one engine saves and the others then load. Each round has a new one."""

    def __init__(self, source: Engine, num_pages: int, num_bytes: int) -> None:
        self._source = source
        self._num_tokens = num_pages * _BLOCK
        self._num_bytes = num_bytes
        self._tokens = [n % _VOCABULARY for n in range(self._num_tokens + 1)]
        self._moved = 0
        self._pulled: dict[str, int] = {}
        source.cache.view(torch.int64).random_()
        self._renew()

    def saving(self) -> Contender:
        return Contender(self._save, self._renew, lambda: self._moved == self._num_tokens)

    def loading(self, engine: Engine, transport: str | None) -> Contender:
        def is_correct() -> bool:
            expected = {transport: self._num_bytes} if transport else {}
            if self._pulled != expected:
                raise BenchmarkError(f"a load should have pulled {expected}, not {self._pulled}")
            return self._moved == self._num_tokens and engine.matches(self._source)

        return Contender(lambda: self._load(engine), engine.clear, is_correct)

    def await_nccl(self, engine: Engine) -> None:
        """Pulls take TCP until the link has joined."""
        deadline = time.monotonic() + _JOIN_S
        while "nccl" not in self._pulled:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"the shards made no NCCL link in {_JOIN_S} s")
            self._renew()
            self._save()
            self._load(engine)

    def _renew(self) -> None:
        self._request = Request(self._tokens, salt=uuid.uuid4().hex)
        self._source.cache.view(torch.int64).add_(1)  # so that a stale page cannot pass
        _wait(self._source.cache)

    def _save(self) -> None:
        self._moved = self._source.worker.save(self._request, self._source.kv)

    def _load(self, engine: Engine) -> None:
        with engine.worker.hold(self._request) as hit:
            self._moved, self._pulled = hit.read(engine.kv), hit.pulled_bytes


def run(size: str | None, device: str, rounds: int) -> Report:
    has_gpu = torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None
    if device == "cuda" and not has_gpu:
        raise ConfigError("--device cuda needs a GPU, a CUDA build of torch, and cupy")
    on_gpu = has_gpu and device != "cpu"
    num_bytes = parse_size(size or ("1GiB" if on_gpu else "256MiB")) // _LARGE_PAGE * _LARGE_PAGE
    if not num_bytes:
        raise ConfigError(f"--size must be at least one page, {format_size(_LARGE_PAGE)}")
    copy, link = ("copy", "nccl") if on_gpu else ("memcpy", "tcp")
    report = Report({"request_bytes": num_bytes, "rounds": rounds, "transport": link})
    if on_gpu:
        report.hardware["gpu"] = torch.cuda.get_device_name()
    for suffix, shape in _SHAPES.items():
        for name, seconds in _measure(shape, num_bytes, on_gpu, rounds).items():
            rates = [num_bytes / each / 1e9 for each in seconds]
            report.figures[name + suffix] = Figure.of(rates, "GB/s")
        remote = "pull" if on_gpu else "remote"
        for ours, other in (("save", copy), ("local", copy), ("same_node", copy), (remote, link)):
            report.ratios[f"{ours}_vs_{other}{suffix}"] = (
                report.figures[ours + suffix].median / report.figures[other + suffix].median
            )
    return report


def _measure(
    shape: tuple[int, int, int], num_bytes: int, on_gpu: bool, rounds: int
) -> dict[str, list[float]]:
    layers, heads, head_dim = shape
    page_bytes = _BLOCK * layers * 2 * heads * head_dim * torch.bfloat16.itemsize
    num_pages = num_bytes // page_bytes
    config = {
        "block_size": _BLOCK,
        # Room for two requests, so that most rounds pay for eviction as a warm cache does.
        "pool": {"size": 2 * num_bytes + 2 * page_bytes, "device": "cuda" if on_gpu else "cpu"},
        "placement": {"shards_per_node": 2},
        "transfer": {"max_nccl_links": 2},
    }
    print(f"measuring {format_size(page_bytes)} pages on two Ray nodes", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(kvcluster.local(_model(*shape), nodes=2, config=config))
        source, local, near, far = (
            Engine(cluster.attach(f"engine-{number}", node=node, shard=shard), num_pages, number)
            for number, (node, shard) in enumerate([(0, 0), (0, 0), (0, 1), (1, 0)])
        )
        prompt = Prompt(source, num_pages, num_bytes)
        contenders = {
            "copy" if on_gpu else "memcpy": _contiguous_copy(source, local, num_bytes),
            "save": prompt.saving(),
            "local": prompt.loading(local, None),
        }
        # The remote load goes before the same-node one, while only one shard can serve it.
        if on_gpu:
            prompt.await_nccl(far)
            gpus = (source.cache.get_device(), far.cache.get_device())
            contenders["nccl"] = stack.enter_context(bare_nccl(num_bytes, *gpus))
            contenders["pull"] = prompt.loading(far, "nccl")
        else:
            contenders["tcp"] = stack.enter_context(raw_tcp(num_bytes))
            contenders["remote"] = prompt.loading(far, "tcp")
        contenders["same_node"] = prompt.loading(near, "mapped")
        return race(contenders, rounds)


def _model(layers: int, heads: int, head_dim: int) -> ModelSpec:
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "hidden_size": heads * head_dim,
        "vocab_size": _VOCABULARY,
        "dtype": "bfloat16",
    }
    return ModelSpec.from_hf(config, weights="benchmark")


def _contiguous_copy(source: Engine, destination: Engine, num_bytes: int) -> Contender:
    origin, target = (
        each.cache.view(torch.int64).flatten()[: num_bytes // 8] for each in (source, destination)
    )

    def run() -> None:
        if target.is_cuda:
            _wait(target.copy_(origin))
        else:
            target.numpy()[:] = origin.numpy()  # one call of the C library's

    return Contender(run, destination.clear, lambda: torch.equal(target, origin))


def _wait(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def command(
    size: Annotated[
        str | None, typer.Option(help="Bytes in a request. Default: 256MiB, or 1GiB on a GPU.")
    ] = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    rounds: Rounds = 7,
    as_json: Json = False,
) -> None:
    """Saves and loads on two local Ray nodes, beside plain copies, raw TCP and bare NCCL."""
    run(size, device, rounds).show(as_json)
