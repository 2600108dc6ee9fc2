"""`generate`, with a load before it and a save after it."""

import dataclasses
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from kvcluster.client.cluster import Cluster
from kvcluster.client.worker import Worker
from kvcluster.engines.transformers.binding import Binding
from kvcluster.engines.transformers.caches import CACHE_ARGUMENT, empty_cache, first_row, read_cache
from kvcluster.engines.transformers.calls import Call, read_call
from kvcluster.engines.transformers.lora import LoraDigests
from kvcluster.engines.transformers.model_state import require_plain_forward
from kvcluster.engines.transformers.weights import Stamp, take_stamp
from kvcluster.errors import ModelError, RequestHashError, one_line
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters
from kvcluster.model.spec import ModelSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Reuse:
    """What the cache did for one call."""

    tokens: int = 0
    """How many of the prompt's tokens were loaded and not computed."""
    pulled_bytes: Mapping[str, int] = field(default_factory=dict)
    """What other shards sent for them, by transport: `mapped`, `nccl` or `tcp`."""
    reason: str | None = None
    """Why the call went around the cache, if it did."""
    weights: str | None = field(default=None, compare=False)
    """The identity of the base weights that the call was keyed by."""
    lora: str | None = field(default=None, compare=False)
    """The digest of the PEFT adapters that the call was keyed by, if any were active."""


class CachedModel:
    """Made by `attach`. As safe from many threads as the model is."""

    def __init__(self, model: Any, binding: Binding) -> None:
        self._model = model
        self._binding = binding
        self._loras = LoraDigests(model)
        self._counters = Counters()
        self._thread = threading.local()

    def generate(self, *args: Any, salt: str | None = None, **kwargs: Any) -> Any:
        """Takes, returns and raises what `model.generate` does.

        Calls share blocks only when their salts are equal. A call that cannot be keyed, or that
        the cache fails, is computed in full and counted in `stats`.
        """
        self._counters.add("calls")
        try:
            call = read_call(self._model, args, kwargs, salt)
            require_plain_forward(self._model)
            worker, stamp = self._binding.current()
            request = dataclasses.replace(call.request, lora=self._loras.current())
            call = dataclasses.replace(call, request=request)
            _require_keyable(request, worker.model)
        except RequestHashError as error:
            reason = error.reason
        except Exception as error:
            logger.warning("cannot key this call: %s", one_line(error))
            reason = "invalid"
        else:
            since = time.monotonic()
            cache, arguments = self._load(worker, call)
            output = self._model.generate(**arguments, **{CACHE_ARGUMENT: cache})
            self._save(worker, stamp, call, output, cache, since)
            return output
        self._counters.add(f"uncacheable.{reason}")
        self._thread.reuse = Reuse(reason=reason)
        return self._model.generate(*args, **kwargs)

    @property
    def last_reuse(self) -> Reuse:
        """For this thread's latest call. It is set before the first token."""
        return getattr(self._thread, "reuse", Reuse())

    def update_weights(self, weights: str | None = None) -> None:
        """Names the model's weights as they are now; left out, the name is their digest."""
        self._binding.identify(weights)

    def stats(self) -> dict[str, int]:
        """The counters since `attach`, its worker's too. One that is still zero is absent."""
        return dict(sorted((self._binding.stats() + Counter(self._counters.snapshot())).items()))

    def close(self) -> None:
        """Leaves the cluster. What it saved stays, and later calls run uncached."""
        self._binding.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, worker: Worker, call: Call) -> tuple[Any, dict[str, Any]]:
        """A cache, and the arguments that compute what it lacks."""
        try:
            with worker.hold(call.request) as hit:
                tokens = call.images.resumable(hit.tokens, call.num_rows)
                cache = read_cache(hit, tokens, self._model, worker, call.num_rows)
            tokens = cache.get_seq_length()
            arguments = call.resuming(self._model, tokens)
            reuse = Reuse(tokens=tokens, pulled_bytes=hit.pulled_bytes if tokens else {})
        except Exception as error:
            self._count_failure("failed_loads", error)
            cache, arguments, reuse = empty_cache(self._model), call.arguments, Reuse()
        self._thread.reuse = dataclasses.replace(
            reuse, weights=worker.model.weights, lora=call.request.lora
        )
        return cache, arguments

    def _save(
        self, worker: Worker, stamp: Stamp, call: Call, output: Any, cache: Any, since: float
    ) -> None:
        try:
            require_plain_forward(self._model)
            if not stamp.holds_for(take_stamp(self._model, stamp)):
                raise RequestHashError("the weights changed during the call", "weights")
            if self._loras.current() != call.request.lora:
                raise RequestHashError("the adapters changed during the call", "peft")
            tokens = _tokens_to_save(call, output, worker.model)
            worker.save(
                dataclasses.replace(call.request, tokens=tokens), first_row(cache), since=since
            )
        except RequestHashError as error:
            self._counters.add(f"failed_saves.{error.reason}")
        except Exception as error:
            self._count_failure("failed_saves", error)

    def _count_failure(self, what: str, error: Exception) -> None:
        self._counters.add(f"{what}.engine")
        logger.warning("%s: %s", what.replace("_", " "), one_line(error))


def attach(
    cluster: Cluster,
    model: Any,
    *,
    name: str,
    node: int | None = None,
    shard: int | None = None,
    weights: str | None = None,
    endpoint: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> CachedModel:
    """Registers a loaded model, with or without PEFT adapters, as a worker. It is not changed.

    `weights` is your version of the weights and config, in place of a digest that reads them
    all. The other arguments are those of `Cluster.attach`.
    """
    if not all(hasattr(model, needed) for needed in ("generate", "config", "modules")):
        raise ModelError(
            f"model must be a loaded transformers model that generates, not {type(model).__name__}"
        )

    def attach_worker(spec: ModelSpec) -> Worker:
        # The cluster picks the shard on torch's current GPU, which need not be the model's.
        with torch.cuda.device(model.device if model.device.type == "cuda" else -1):
            return cluster.attach(
                name, node=node, shard=shard, model=spec, endpoint=endpoint, labels=labels
            )

    return CachedModel(model, Binding(model, attach_worker, weights))


def _require_keyable(request: Request, spec: ModelSpec) -> None:
    if spec.max_stable_tokens is not None and len(request.tokens) > spec.max_stable_tokens:
        raise RequestHashError("at this length RoPE varies with the length", "rope")
    covered = sum(length for item in request.media for _, length in item.runs)
    if sum(map(request.tokens.count, set(spec.placeholder_tokens))) > covered:
        raise RequestHashError("a placeholder token stands for no image", "placeholder")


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
