"""What one call stores, and when."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from kvcluster.client.worker import Worker
from kvcluster.engines.transformers.caches import CacheContents, Snapshot
from kvcluster.engines.transformers.calls import Call
from kvcluster.model.spec import ModelSpec


class Saves:
    """For one attempt at a call. Dropping it stores nothing more."""

    def __init__(self, worker: Worker, call: Call, contents: CacheContents, since: float) -> None:
        self._worker = worker
        self._call = call
        self._contents = contents
        self._since = since
        self._kept: dict[int, Snapshot] = {}
        self._latest: dict[int, Snapshot] = {}

    def keep(self, position: int) -> None:
        """The cache is at this boundary, which `finish` is to store."""
        self._kept[position] = self._contents.snapshot()

    def stream(self, position: int, compute: Callable[[Callable[[int], None]], None]) -> None:
        """Stores each layer while `compute` brings later ones to `position`, unless it raises.

        `compute` is given a function to call with each layer as it reaches it.
        """
        request, unwritten = self._call.request, deque(self._contents.layers)
        with self._worker.save_layers(request, tokens=position, since=self._since) as saving:

            def write_before(reached: int) -> None:
                while unwritten and unwritten[0] < reached:
                    layer = unwritten.popleft()
                    saving.write(layer, self._contents.tensors(layer, position))

            compute(write_before)
            write_before(self._worker.model.num_layers)

    def after_step(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor that changes nothing: it runs when the cache holds `input_ids`."""
        position, cache = input_ids.shape[1], self._contents.cache
        if self._call.num_rows > 1 and position > len(self._call.request.tokens):
            self._contents.stop_watching()
        # Phi-3 can set the given cache aside.
        elif position % self._worker.block_size == 0 and cache.get_seq_length() == position:
            self._latest = {position: self._contents.snapshot()}
        return scores

    def finish(self, output: Any) -> None:
        """Stores the kept boundaries, and the last block's end that the next turn can reach."""
        spec = self._worker.model
        tokens = _tokens_to_save(self._call, output, spec)
        request = dataclasses.replace(self._call.request, tokens=tokens)
        snapshots = self._kept | self._latest
        if not has_boundaries(spec):
            snapshots = {min(len(tokens), self._contents.cache.get_seq_length()): {}}
        for position, snapshot in snapshots.items():
            if position <= len(tokens):
                kv = self._contents.all_tensors(position, snapshot)
                self._worker.save(request, kv, tokens=position, since=self._since)


def has_boundaries(spec: ModelSpec) -> bool:
    """Whether it resumes only where a window tail or a state was kept."""
    return any(group.kind in ("window", "state") for group in spec.groups)


def _tokens_to_save(call: Call, output: Any, spec: ModelSpec) -> list[int]:
    """The prompt, and what was generated as far as a later prompt would compute the same KV."""
    prompt = list(call.request.tokens)
    # Beams are reordered, so with several rows only the prompt is known to match the KV. Under
    # M-RoPE, a token generated straight after an image gets another position than in a prompt.
    if call.num_rows > 1 or prompt[-1] in spec.placeholder_tokens:
        return prompt
    sequences = output if isinstance(output, torch.Tensor) else output.sequences
    generated = sequences[0, len(prompt) : -1].tolist()  # the last token was never fed back
    text = itertools.takewhile(lambda token: token not in spec.placeholder_tokens, generated)
    return [*prompt, *text][: spec.max_stable_tokens]
