"""Classifier-free guidance that stamps each prediction with its branch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvcluster.engines.diffusers.branches import BRANCHES, NEGATIVE, POSITIVE, Stamp, stamped
from kvcluster.errors import ConfigError


def guide(
    predict: Callable[..., Any],
    positive: Mapping[str, Any],
    negative: Mapping[str, Any] | None = None,
    *,
    scale: float = 1.0,
    group: Any = None,
) -> torch.Tensor:
    """`negative + scale * (positive - negative)`, of `predict(**inputs)` for each branch.

    At a scale of 1 only the positive branch runs. With `group`, a torch process group of two,
    rank 0 runs the positive branch and rank 1 the negative, and both return the result.
    `predict` returns a tensor, or an output whose first item is one, as a transformer does.
    """
    is_guided = scale != 1

    def run(branch: str) -> torch.Tensor:
        with stamped(Stamp(branch, is_guided)):
            output = predict(**inputs[branch])
        sample: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
        return sample

    # Every rank checks both, or one would raise while the other waited for it.
    inputs = {POSITIVE: positive} | ({NEGATIVE: negative or {}} if is_guided else {})
    for branch, given in inputs.items():
        if not given:
            raise ConfigError(f"guidance at scale {scale} needs inputs for the {branch} branch")
    if group is None:
        predictions = [run(branch) for branch in inputs]
    elif group.size() != len(BRANCHES):
        raise ConfigError(f"group must have one rank for each branch, not {group.size()} ranks")
    else:
        # Without guidance too: the ranks' positive states differ, and their latents must not.
        own = run(BRANCHES[group.rank()] if is_guided else POSITIVE).contiguous()
        predictions = [torch.empty_like(own) for _ in BRANCHES]
        torch.distributed.all_gather(predictions, own, group=group)
    if not is_guided:
        return predictions[0]
    conditional, unconditional = predictions
    return unconditional + scale * (conditional - unconditional)
