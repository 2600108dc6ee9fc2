"""Steps skipped, speed-up and error at each threshold, beside the same Flux with no hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.race import BenchmarkError, Contender, Figure, Rounds, race
from benchmarks.report import Report
from benchmarks.step_cache_flux import Denoising, build_flux
from kvcluster.cli.main import Json
from kvcluster.engines.diffusers import StepCache, enable_step_cache

NUM_STEPS = 28
SIDE = 16
SHAPE = {"double_blocks": 2, "single_blocks": 4, "heads": 8}
THRESHOLDS = (0.0, 0.25, 0.6, 1.0, 2.0)
CALIBRATION_SEEDS = (1, 2)


def run(rounds: int) -> Report:
    plain, hooked = build_flux(**SHAPE), build_flux(**SHAPE)
    cache = enable_step_cache(hooked)
    # The published coefficients describe trained weights.
    cache.calibrate(lambda: [_generate(hooked, cache, 0, seed) for seed in CALIBRATION_SEEDS])
    half = _threshold_for_half(hooked, cache)
    thresholds = {f"threshold_{each:g}": each for each in THRESHOLDS} | {"half": half}

    def uncached() -> tuple[torch.Tensor, int]:
        return Denoising(0, SIDE, NUM_STEPS).finish(plain), 0

    runs: dict[str, Callable[[], tuple[torch.Tensor, int]]] = {"none": uncached}
    runs |= {name: functools.partial(_generate, hooked, cache, t) for name, t in thresholds.items()}
    results: dict[str, list[tuple[torch.Tensor, int]]] = {name: [] for name in runs}
    seconds = race({name: _contender(runs[name], results[name]) for name in runs}, rounds)

    report = Report(
        {
            "weights": "random, so the errors say nothing about a trained model's images",
            "coefficients": f"fitted on {len(CALIBRATION_SEEDS)} other seeds",
            "steps": NUM_STEPS,
            "image_tokens": SIDE * SIDE,
            **SHAPE,
            "half_threshold": round(half, 4),
            "rounds": rounds,
        }
    )
    exact = results["none"][0][0]
    base = report.figures["none"] = Figure.of([1e3 * s for s in seconds["none"]], "ms")
    for name in thresholds:
        latents, skipped = results[name][0]
        error = float((latents - exact).norm() / exact.norm())
        time = report.figures[name] = Figure.of([1e3 * s for s in seconds[name]], "ms")
        report.figures[f"{name}_skipped"] = Figure.of([skipped], "steps")
        report.figures[f"{name}_error"] = Figure.of([100 * error], "% of the final latents, L2")
        ratio = "step_cache_vs_none" if name == "half" else f"{name}_vs_none"
        report.ratios[ratio] = base.median / time.median
    return report


def _generate(
    transformer: Any, cache: StepCache, threshold: float, seed: int = 0
) -> tuple[torch.Tensor, int]:
    """The final latents, and how many steps were skipped."""
    cache.threshold = threshold
    with cache.request(NUM_STEPS) as request:
        latents = Denoising(seed, SIDE, NUM_STEPS).finish(transformer)
    return latents, request.stats().get("skipped.positive", 0)


def _threshold_for_half(transformer: Any, cache: StepCache) -> float:
    low, high = 0.0, 2.0
    for _ in range(16):
        middle = (low + high) / 2
        skipped = _generate(transformer, cache, middle)[1]
        if skipped == NUM_STEPS // 2:
            return middle
        low, high = (middle, high) if skipped < NUM_STEPS // 2 else (low, middle)
    raise BenchmarkError("no threshold skips exactly half of the steps")


def _contender(
    generate: Callable[[], tuple[torch.Tensor, int]], results: list[tuple[torch.Tensor, int]]
) -> Contender:
    return Contender(
        lambda: results.append(generate()),
        lambda: None,
        lambda: torch.equal(results[-1][0], results[0][0]),
    )


def command(rounds: Rounds = 5, as_json: Json = False) -> None:
    """A small random Flux with the step cache at several thresholds, and without it."""
    run(rounds).show(as_json)
