"""`generate`, with a load before it and a save after it."""

import dataclasses
import functools
import logging
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from kvcluster.client.cluster import Cluster
from kvcluster.client.hit import Hit
from kvcluster.client.worker import Worker
from kvcluster.engines.transformers.binding import Binding
from kvcluster.engines.transformers.blend_options import (
    BlendOptions,
    model_refusal,
    request_refusal,
)
from kvcluster.engines.transformers.blending import Blending
from kvcluster.engines.transformers.calls import Call, read_call
from kvcluster.engines.transformers.generation import Generation
from kvcluster.engines.transformers.lora import LoraDigests
from kvcluster.engines.transformers.model_state import require_plain_forward
from kvcluster.engines.transformers.weights import WeightsStamp, take_stamp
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
    blended_tokens: int = 0
    """How many more took their KV from a document cached alone. With any, output is approximate."""
    blend_refusal: str | None = None
    """Why a call with `documents` was served exactly, if it could not be blended."""
    weights: str | None = field(default=None, compare=False)
    """The identity of the base weights that the call was keyed by."""
    lora: str | None = field(default=None, compare=False)
    """The digest of the PEFT adapters that the call was keyed by, if any were active."""


class CachedModel:
    """Made by `attach`. As safe from many threads as the model is."""

    def __init__(self, model: Any, binding: Binding, *, layer_wise: bool) -> None:
        self._layer_wise = layer_wise
        self._model = model
        self._binding = binding
        self._loras = LoraDigests(model)
        self._counters = Counters()
        self._thread = threading.local()
        self._refused_models: set[str] = set()

    def generate(
        self,
        *args: Any,
        salt: str | None = None,
        documents: Sequence[tuple[int, int]] | None = None,
        recompute: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Takes, returns and raises what `model.generate` does.

        Calls share blocks only when their salts are equal. A call that cannot be keyed, or that
        the cache fails, is computed in full and counted in `stats`.

        `documents` asks for an approximate result. Each is the (first position, length) of a span
        whose KV may come from that text cached alone. `recompute` is the share of their tokens
        that is computed again in context: 0.15 unless given.
        """
        blend = BlendOptions.of(documents, recompute)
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
            if blend:
                return self._blend(worker, stamp, call, blend)
            return self._generate(worker, stamp, call)
        self._counters.add(f"uncacheable.{reason}")
        self._binding.note_uncacheable(reason)
        if blend:
            self._counters.add(f"blend.refused.{reason}")
        self._thread.reuse = Reuse(reason=reason, blend_refusal=reason if blend else None)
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

    def _blend(self, worker: Worker, stamp: WeightsStamp, call: Call, options: BlendOptions) -> Any:
        options.require_within(len(call.request.tokens))
        blended, refusal = None, request_refusal(call.request) or self._model_refusal(worker.model)
        if not refusal:
            unchanged = functools.partial(self._require_unchanged, stamp, call)
            try:
                blended = Blending(
                    self._model, worker, call, counters=self._counters, require_unchanged=unchanged
                ).prepare(options)
            except Exception as error:
                logger.warning("cannot blend this call: %s", one_line(error))
                refusal = "failed"
        if refusal:
            self._counters.add(f"blend.refused.{refusal}")
        if blended is None:
            return self._generate(worker, stamp, call, refusal)
        self._thread.reuse = Reuse(
            tokens=blended.exact_tokens,
            blended_tokens=blended.blended_tokens,
            pulled_bytes=blended.pulled_bytes,
            weights=worker.model.weights,
        )
        return self._model.generate(**blended.arguments)

    def _model_refusal(self, spec: ModelSpec) -> str | None:
        refusal = model_refusal(self._model, spec)
        if refusal and refusal not in self._refused_models:
            self._refused_models.add(refusal)
            logger.warning("blending does not support %s, so documents are served exactly", refusal)
        return refusal

    def _require_unchanged(self, stamp: WeightsStamp, call: Call) -> None:
        require_plain_forward(self._model)
        if not stamp.holds_for(take_stamp(self._model, stamp)):
            raise RequestHashError("the weights changed during the call", "weights")
        if self._loras.current() != call.request.lora:
            raise RequestHashError("the adapters changed during the call", "peft")

    def _generate(
        self, worker: Worker, stamp: WeightsStamp, call: Call, blend_refusal: str | None = None
    ) -> Any:
        def report(hit: Hit | None, tokens: int) -> None:
            self._thread.reuse = Reuse(
                tokens=tokens,
                pulled_bytes=hit.pulled_bytes if hit else {},
                blend_refusal=blend_refusal,
                weights=worker.model.weights,
                lora=call.request.lora,
            )

        return Generation(
            self._model,
            worker,
            call,
            layer_wise=self._layer_wise,
            counters=self._counters,
            report=report,
            require_unchanged=functools.partial(self._require_unchanged, stamp, call),
        ).run()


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
    layer_wise: bool = False,
) -> CachedModel:
    """Registers a loaded model, with or without PEFT adapters, as a worker. It is not changed.

    `weights` is your version of the weights and config, in place of a digest that reads them
    all. With `layer_wise`, each layer is computed as soon as it has landed, and saved as soon as
    it is computed. The other arguments are those of `Cluster.attach`.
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

    return CachedModel(model, Binding(model, attach_worker, weights), layer_wise=layer_wise)


def _require_keyable(request: Request, spec: ModelSpec) -> None:
    if spec.max_stable_tokens is not None and len(request.tokens) > spec.max_stable_tokens:
        raise RequestHashError("at this length RoPE varies with the length", "rope")
    covered = sum(length for item in request.media for _, length in item.runs)
    if sum(map(request.tokens.count, set(spec.placeholder_tokens))) > covered:
        raise RequestHashError("a placeholder token stands for no image", "placeholder")
