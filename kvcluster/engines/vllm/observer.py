"""Observe-only mode: counts the hits that a cache would have had, and moves nothing."""

import json
from collections import OrderedDict
from typing import Any

from kvcluster.engines.vllm.requests import Adapters, to_request, tokens_of
from kvcluster.errors import ConfigError, RequestHashError
from kvcluster.keys.hasher import BlockHasher, BlockHashes
from kvcluster.keys.namespace import Namespace
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters

_REMEMBERED_BLOCKS = 1 << 20
_TRACE_BLOCK_TOKENS = 512  # as in Mooncake's traces


class Observer:
    """Would-be hits are on this engine's earlier requests, as if memory had no limit but ours."""

    def __init__(self, vllm_config: Any, block_size: int, trace: str | None) -> None:
        self.counters = Counters()
        model = vllm_config.model_config
        self._hasher, self._trace_hasher = (
            # Equal in every replica, so that their traces can be merged.
            BlockHasher(
                Namespace(
                    weights="observed",
                    model_type=model.hf_config.model_type,
                    quantization="",
                    dtype="",
                    compute_dtype="",
                    rope="",
                    config_digest="",
                    block_size=size,
                    vocab_size=model.get_vocab_size() or None,
                )
            )
            for size in (block_size, _TRACE_BLOCK_TOKENS)
        )
        self._adapters = Adapters()
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        try:
            self._trace = open(trace, "a", buffering=1, encoding="utf-8") if trace else None  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"trace: cannot write {trace}: {error.strerror}") from None

    def arrive(self, request: Any) -> None:
        self.counters.add("prompt_tokens", request.num_prompt_tokens)
        if found := self._hashed(request, 0):
            _, hashes = found
            blocks = hashes.first(hashes.num_loadable_blocks)
            hit = next((n for n, each in enumerate(blocks) if each not in self._seen), len(blocks))
            self.counters.add("would_hit_tokens", hit * self._hasher.namespace.block_size)

    def finish(self, request: Any) -> None:
        if (found := self._hashed(request, request.num_tokens - 1, is_counted=False)) is None:
            return
        keyed, hashes = found
        for each in reversed(hashes.first(hashes.num_blocks)):
            self._seen[each] = None
            self._seen.move_to_end(each)
        while len(self._seen) > _REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)
        if self._trace:
            blocks = self._trace_hasher.hash(keyed).first(
                request.num_prompt_tokens // _TRACE_BLOCK_TOKENS
            )
            line = {
                "timestamp": round(request.arrival_time * 1000),
                "input_length": request.num_prompt_tokens,
                "output_length": request.num_output_tokens,
                "hash_ids": [int.from_bytes(each[:6], "little") for each in blocks],
            }
            try:
                self._trace.write(json.dumps(line) + "\n")
            except OSError:
                self.counters.add("dropped_trace_lines")

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def _hashed(
        self, request: Any, num_tokens: int, is_counted: bool = True
    ) -> tuple[Request, BlockHashes] | None:
        try:
            lora = self._adapters.digest(request.lora_request)
            keyed = to_request(request, lora, tokens_of(request, num_tokens))
            return keyed, self._hasher.hash(keyed)
        except Exception as error:
            reason = error.reason if isinstance(error, RequestHashError) else "invalid"
            self.counters.add(f"uncacheable.{reason}", is_counted)
            return None
