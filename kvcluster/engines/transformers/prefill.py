"""Computes part of a prompt into a cache, as `generate` would, and chooses no token."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import torch

from kvcluster.engines.transformers.base_model import unwrap
from kvcluster.engines.transformers.caches import CACHE_ARGUMENT
from kvcluster.engines.transformers.calls import Call

_MIN_TIMED_TOKENS = 128  # a shorter prefill shows mostly the fixed costs of a forward pass


class ForwardTimer:
    """A logits processor that changes nothing. It reports the seconds until the first logits."""

    def __init__(self, num_tokens: int, report: Callable[[int, float], None]) -> None:
        self._num_tokens = num_tokens
        self._report = report
        self._started_at = time.perf_counter() if num_tokens >= _MIN_TIMED_TOKENS else None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._started_at is not None:
            if scores.is_cuda:  # choosing the token would wait for the device anyway
                torch.cuda.current_stream(scores.device).synchronize()
            self._report(self._num_tokens, time.perf_counter() - self._started_at)
            self._started_at = None
        return scores


@torch.no_grad()
def prefill(model: Any, call: Call, cache: Any, start: int, stop: int) -> None:
    """`cache` holds the first `start` tokens in one row. Neither end is inside an image."""
    model = unwrap(model)[0]
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {CACHE_ARGUMENT: cache, "use_cache": True}
    inputs |= call.images.within(start, stop)
    for name in ("input_ids", "mm_token_type_ids"):
        if name in call.arguments:
            inputs[name] = call.arguments[name][:, start:stop]
    if "position_ids" in accepted:
        inputs["position_ids"] = call.position_ids(model)[..., start:stop]
    if "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = 1
    model(**{k: v.to(model.device) if torch.is_tensor(v) else v for k, v in inputs.items()})
