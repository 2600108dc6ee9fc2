"""When a step may reuse the last residual, and the fit behind that estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import torch

from kvcluster.errors import ConfigError


@dataclass(frozen=True)
class BranchState:
    """Of one request's one branch. Its tensors are never written."""

    modulated: torch.Tensor
    """At the previous step."""
    residual: torch.Tensor
    """The blocks' output less their input, when they last ran."""
    accumulated: float = 0.0
    """The estimated change of the residual since then."""


@dataclass(frozen=True)
class Policy:
    threshold: float
    coefficients: tuple[float, ...]

    @classmethod
    def of(cls, threshold: Any, coefficients: Any) -> Self:
        if (
            isinstance(threshold, bool)
            or not isinstance(threshold, Real)
            or not float(threshold) >= 0
        ):
            raise ConfigError(f"threshold must be a number from 0 up, not {threshold!r}")
        try:
            values = np.asarray(coefficients, dtype=float)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.ndim != 1 or not values.size or not np.isfinite(values).all():
            raise ConfigError(
                f"coefficients must be a list of finite numbers, not {coefficients!r}"
            )
        return cls(float(threshold), tuple(values.tolist()))

    def after_skip(self, state: BranchState, modulated: torch.Tensor) -> BranchState | None:
        """The next state if this step can be skipped. A change that is not a number cannot."""
        change, estimate = relative_change(modulated, state.modulated), 0.0
        for coefficient in self.coefficients:
            estimate = estimate * change + coefficient
        accumulated = state.accumulated + abs(estimate)
        if accumulated < self.threshold:
            return BranchState(modulated, state.residual.to(modulated.device), accumulated)
        return None


def relative_change(new: torch.Tensor, old: torch.Tensor) -> float:
    """Infinite between tensors of different shapes or types."""
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        return math.inf
    old = old.to(new.device, torch.float32)
    return float((new.float() - old).abs().mean() / old.abs().mean())


def fit(samples: Sequence[tuple[float, float]], degree: int) -> tuple[float, ...]:
    """Least squares, over pairs of the input's change and the residual's."""
    usable = [pair for pair in samples if all(map(math.isfinite, pair))]
    if (found := len({change for change, _ in usable})) <= degree:
        raise ConfigError(
            f"a fit of degree {degree} needs {degree + 1} different step changes, and the "
            f"calibration's requests gave {found}"
        )
    changes, effects = np.array(usable).T
    return tuple(np.polyfit(changes, effects, degree).tolist())
