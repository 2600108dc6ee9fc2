"""The step cache of one transformer: finds each call's request and branch."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from kvcluster.engines.diffusers import hooks
from kvcluster.engines.diffusers.branches import declared_branch
from kvcluster.engines.diffusers.extractors import Extractor, extractor_for
from kvcluster.engines.diffusers.pipeline_runs import PipelineRuns
from kvcluster.engines.diffusers.policy import Policy, fit, relative_change
from kvcluster.engines.diffusers.requests import StepRequest, import_request
from kvcluster.errors import ConfigError, ModelError
from kvcluster.metrics.counters import Counters

logger = logging.getLogger(__name__)

_Samples = list[tuple[float, float]]


class StepCache:
    """Made by `enable_step_cache`. Threads and tasks may run different requests at once."""

    def __init__(
        self, transformer: Any, pipeline: Any, extractor: Extractor, policy: Policy
    ) -> None:
        self._transformer = transformer
        self._policy = policy
        self._names = hooks.parameter_names(transformer)
        self._counters = Counters()
        self._runs = PipelineRuns(pipeline, self.request)
        self._active: ContextVar[StepRequest | None] = ContextVar("request", default=None)
        self._pass: ContextVar[hooks.Pass | None] = ContextVar("pass", default=None)
        self._samples: ContextVar[_Samples | None] = ContextVar("samples", default=None)
        hooks.add_hooks(transformer, extractor, self._pass, self._call, self._runs.end)
        self._is_enabled = True

    @property
    def threshold(self) -> float:
        """Can be set at any time. At 0 no step is skipped."""
        return self._policy.threshold

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        self._policy = Policy.of(threshold, self._policy.coefficients)

    def request(
        self, num_steps: int, *, guided: bool = False, rank: int | None = None
    ) -> StepRequest:
        """State for one generation.

        `guided` and `rank` matter only to calls with neither hint nor stamp: whether each step
        predicts both branches, and which one this process runs, if they run in parallel.
        """
        return StepRequest(self._active, num_steps, guided, rank)

    def resume(self, state: Mapping[str, torch.Tensor], *, rank: int | None = None) -> StepRequest:
        """Goes on from `StepRequest.export`, in any process that has the same weights."""
        return import_request(self._active, state, rank)

    def calibrate(self, generate: Callable[[], object], *, degree: int = 4) -> tuple[float, ...]:
        """Fits, adopts and returns coefficients. `generate` runs a few requests, in full."""
        if isinstance(degree, bool) or not isinstance(degree, int) or degree < 0:
            raise ConfigError(f"degree must be a whole number from 0 up, not {degree!r}")
        samples: _Samples = []
        token = self._samples.set(samples)
        try:
            generate()
        finally:
            self._samples.reset(token)
        self._policy = Policy.of(self.threshold, fit(samples, degree))
        return self._policy.coefficients

    def stats(self) -> dict[str, int]:
        """Calls so far: `computed`, `skipped`, and `untracked` for those outside any request."""
        return self._counters.snapshot()

    def disable(self) -> None:
        """Removes the hooks. The transformer can then be enabled again."""
        if self._is_enabled:
            self._is_enabled = False
            hooks.remove_hooks(self._transformer)
            self._runs.end_all()

    def _call(
        self,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        hint: object,
        context: str | None,
    ) -> Any:
        _require_compatible(self._transformer)
        declared = declared_branch(hint, context)
        timestep = _first((dict(zip(self._names, args, strict=False)) | kwargs).get("timestep"))
        request = self._active.get()
        if request is None and declared and context:
            request = self._runs.request_for(declared.branch, timestep)
        if request is None:
            self._count_untracked()
            return forward(*args, **kwargs)
        branch, progress = request._locate(declared, timestep)
        previous, samples = request._states.get(branch), self._samples.get()
        must_run = samples is not None or request._is_last(progress)
        current = hooks.Pass(self._policy, None if must_run else previous)
        token = self._pass.set(current)
        try:
            output = forward(*args, **kwargs)
        except BaseException:
            self._runs.end()
            raise
        finally:
            self._pass.reset(token)
        if (state := current.state) is None:
            raise ModelError("the forward pass did not reach the extractor's first block and head")
        if samples is not None and previous:
            change = relative_change(state.modulated, previous.modulated)
            samples.append((change, relative_change(state.residual, previous.residual)))
        request._commit(branch, progress, state, current.skips)
        self._counters.add("skipped" if current.skips else "computed")
        return output

    def _count_untracked(self) -> None:
        if "untracked" not in self.stats():
            logger.warning("no step is skipped outside a request; use `with cache.request(steps):`")
        self._counters.add("untracked")


def enable_step_cache(
    model: Any,
    *,
    threshold: float = 0.25,
    coefficients: Sequence[float] | None = None,
    extractor: Extractor | None = None,
) -> StepCache:
    """Hooks a diffusers transformer, or a pipeline's, to skip steps that would change little.

    A higher `threshold` skips more. `coefficients` replace the extractor's, and `extractor`
    describes a family other than Flux.
    """
    pipeline = None if isinstance(model, torch.nn.Module) else model
    transformer = model if pipeline is None else getattr(pipeline, "transformer", None)
    if not isinstance(transformer, torch.nn.Module):
        raise ModelError(
            f"model must be a diffusers transformer or its pipeline, not {type(model).__name__}"
        )
    extractor = extractor or extractor_for(transformer)
    policy = Policy.of(threshold, extractor.coefficients if coefficients is None else coefficients)
    _require_compatible(transformer)
    if hooks.is_hooked(transformer):
        raise ModelError("this transformer has a step cache already; disable that one first")
    return StepCache(transformer, pipeline, extractor, policy)


def _require_compatible(transformer: Any) -> None:
    """Either can be switched on later, so each call checks again."""
    if getattr(transformer, "is_cache_enabled", False):
        raise ModelError("one of diffusers' own caches is on; call disable_cache() first")
    # Each rank would decide from its own tokens, and one that skipped would leave the rest waiting.
    if getattr(getattr(transformer, "_parallel_config", None), "context_parallel_config", None):
        raise ModelError("the step cache does not support context parallelism")


def _first(timestep: Any) -> float:
    return math.nan if timestep is None else float(torch.as_tensor(timestep).flatten()[0])
