"""A stand-in for an engine: a worker and paged tensors, with saves and loads to time."""

import importlib.util
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from benchmarks.race import BenchmarkError, Contender
from benchmarks.shapes import BLOCK_SIZE, VOCAB_SIZE
from kvcluster import PagedKV, Request, Worker

NEEDS_GPU = "needs a GPU, a CUDA build of torch, and cupy"
_JOIN_S = 120


class Engine:
    """A worker, and a paged cache in which a request's blocks are scattered."""

    def __init__(self, worker: Worker, num_pages: int, seed: int) -> None:
        self.worker = worker
        layers = worker.empty_kv(BLOCK_SIZE)
        block, num_blocks = layers[0][0], num_pages + num_pages // 4
        self.cache = block.new_zeros(len(layers), 2, num_blocks, *block.shape)
        generator = torch.Generator().manual_seed(seed)
        self.ids = torch.randperm(num_blocks, generator=generator)[:num_pages].tolist()
        self.kv = PagedKV([tuple(layer) for layer in self.cache], self.ids)

    def clear(self) -> None:
        self.cache.zero_()
        wait(self.cache)

    def matches(self, other: "Engine") -> bool:
        return all(
            torch.equal(ours[:, self.ids], theirs[:, other.ids].to(ours.device))
            for ours, theirs in zip(
                self.cache.view(torch.int64), other.cache.view(torch.int64), strict=True
            )
        )


class Prompt:
    """The request that one engine saves and the others then load. Each round has a new one."""

    def __init__(self, source: Engine, num_pages: int, num_bytes: int) -> None:
        self._source = source
        self._num_tokens = num_pages * BLOCK_SIZE
        self._num_bytes = num_bytes
        self.tokens = [n % VOCAB_SIZE for n in range(self._num_tokens + 1)]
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
            self.save_anew()
            self._load(engine)

    def save_anew(self) -> None:
        self._renew()
        self._save()

    def _renew(self) -> None:
        self.salt = uuid.uuid4().hex
        self._request = Request(self.tokens, salt=self.salt)
        self._source.cache.view(torch.int64).add_(1)  # so that a stale page cannot pass
        wait(self._source.cache)

    def _save(self) -> None:
        self._moved = self._source.worker.save(self._request, self._source.kv)

    def _load(self, engine: Engine) -> None:
        with engine.worker.hold(self._request) as hit:
            self._moved, self._pulled = hit.read(engine.kv), hit.pulled_bytes


def contiguous_copy(
    source: Engine, destination: Engine, num_bytes: int, num_threads: int = 1
) -> Contender:
    origin, target = (
        each.cache.view(torch.int64).flatten()[: num_bytes // 8] for each in (source, destination)
    )

    def run() -> None:
        if target.is_cuda:
            wait(target.copy_(origin))
            return
        # Each thread makes one call of the C library's.
        ours, *theirs = zip(
            *(np.array_split(each.numpy(), num_threads) for each in (target, origin)), strict=True
        )
        with ThreadPoolExecutor(num_threads) as threads:
            for share in theirs:
                threads.submit(np.copyto, *share)
            np.copyto(*ours)

    return Contender(run, destination.clear, lambda: torch.equal(target, origin))


def wait(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def has_gpu() -> bool:
    return torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None
