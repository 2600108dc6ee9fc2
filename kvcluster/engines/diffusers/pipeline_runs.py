"""Stands a request in for each call of a pipeline whose caller made none."""

import threading
from collections.abc import Callable
from typing import Any

from kvcluster.engines.diffusers.requests import StepRequest


class _Latest(threading.local):
    def __init__(self) -> None:
        self.request: StepRequest | None = None
        self.schedule: object = None
        """The scheduler's `timesteps`, which each pipeline call makes anew."""
        self.positions: dict[str, object] = {}
        """By branch, the pipeline's `current_timestep`, which each step makes anew."""


class PipelineRuns:
    """A pipeline that raises tells no hook, so its calls are told apart by what they leave on it.

    Timesteps alone cannot: a call may start below where the last one broke off, and in bfloat16
    two steps of one call may be equal.
    """

    def __init__(self, pipeline: Any, new_request: Callable[[int], StepRequest]) -> None:
        self._pipeline = pipeline
        self._new_request = new_request
        self._latest = _Latest()

    def request_for(self, branch: str, timestep: float) -> StepRequest | None:
        """None unless the pipeline has begun a step, since others may share its transformer."""
        pipeline, latest = self._pipeline, self._latest
        num_steps = getattr(pipeline, "num_timesteps", None)
        position = getattr(pipeline, "current_timestep", object())
        if num_steps is None or position is None or position is latest.positions.get(branch):
            self.end()
            return None
        latest.positions[branch] = position
        schedule = getattr(getattr(pipeline, "scheduler", None), "timesteps", object())
        if (
            latest.request is None
            or schedule is not latest.schedule
            or timestep > latest.request._progress.timestep
        ):
            latest.request, latest.schedule = self._new_request(num_steps), schedule
        return latest.request

    def end(self) -> None:
        """Frees this thread's request."""
        self._latest.request = None

    def end_all(self) -> None:
        self._latest = _Latest()
