"""The replay command: what a trace would gain, and how much memory that takes."""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvcluster.cli.plan import size_option, tokens_that_fit
from kvcluster.config.sizes import format_size
from kvcluster.errors import ConfigError
from kvcluster.model.spec import ModelSpec
from kvcluster.replay.baselines import ceiling, pooled_lru, private_lru
from kvcluster.replay.plot import check_plot, plot
from kvcluster.replay.setup import DEFAULT_BYTES_PER_TOKEN, ROUTINGS, Setup
from kvcluster.replay.simulation import simulate
from kvcluster.replay.trace import Trace, read_trace
from kvcluster.routing.speeds import Speeds, should_pull
from kvcluster.store.eviction.policy import POLICIES

_CURVE = (0.25, 0.5, 1, 2, 4)
_LOG_EVERY_S = 10.0
_CACHES = {
    "hit_rate": "kvcluster",
    "pooled_lru_hit_rate": "One pooled LRU",
    "private_lru_hit_rate": "Private LRUs, prefix-aware routing",
    "private_lru_round_robin_hit_rate": "Private LRUs, round robin",
}


def run(
    path: Path,
    *,
    workers: int,
    capacity_tokens: int | None,
    capacity: str | None,
    model: str | None,
    tp: int,
    dtype: str | None,
    routing: str,
    eviction: str,
    block_size: int,
    prefill_speed: float | None,
    link_speed: str | None,
    plot_path: Path | None,
    as_json: bool,
) -> None:
    require_choice("--routing", routing, ROUTINGS)
    require_choice("--eviction", eviction, POLICIES)
    if (capacity is None) == (capacity_tokens is None):
        raise ConfigError("give either --capacity-tokens, or --capacity with --model")
    if model is None and (capacity is not None or dtype is not None or tp != 1):
        raise ConfigError("--capacity, --dtype and --tp need --model, to turn bytes into tokens")
    capacity_bytes = None if capacity is None else size_option("--capacity", capacity)
    speeds = _speeds(prefill_speed, link_speed)
    if plot_path:
        check_plot(plot_path)
    trace = read_trace(path, block_size)

    tokens_in = None if model is None else _sizing(model, dtype, tp, trace)
    bytes_per_token = DEFAULT_BYTES_PER_TOKEN if tokens_in is None else 2**50 / tokens_in(2**50)
    if tokens_in and capacity_bytes:
        capacity_tokens = tokens_in(capacity_bytes)
    if not capacity_tokens or capacity_tokens < block_size:
        raise ConfigError(f"the capacity is less than one block of {block_size} tokens")
    setup = Setup(
        workers=workers,
        capacity_tokens=capacity_tokens,
        routing=routing,
        eviction=eviction,
        bytes_per_token=bytes_per_token,
        speeds=speeds,
    )

    sizes = sorted({max(block_size, int(capacity_tokens * each)) for each in _CURVE})
    sizes = sizes if plot_path else [capacity_tokens]
    with progress(len(sizes) * len(trace.arrivals)) as advance:
        points = [_point(trace, replace(setup, capacity_tokens=size), advance) for size in sizes]
    for point in points:
        point["capacity_bytes"] = (
            round(point["capacity_tokens"] * bytes_per_token) if model else None
        )
    report = {
        "requests": len(trace.arrivals),
        "input_tokens": trace.num_tokens,
        "ceiling": ceiling(trace),
        "workers": workers,
        "routing": routing,
        "eviction": eviction,
        **points[sizes.index(capacity_tokens)],
        "curve": points if plot_path else None,
    }
    if plot_path:
        plot(
            plot_path,
            f"{path.name} on {workers} workers",
            {point["capacity_tokens"]: _label(point, "\n") for point in points},
            {name: [point[field] for point in points] for field, name in _CACHES.items()},
            report["ceiling"],
        )
    if as_json:
        print(json.dumps(report))
    else:
        _show(report, points, setup)


def require_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{option} must be {' or '.join(choices)}, not {value!r}")


@contextmanager
def progress(total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and in a log a line now and then. Both go to stderr."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Replaying", total=total)
            yield lambda: bar.advance(task)
        return
    done, said_at = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, said_at
        done += 1
        if time.monotonic() > said_at + _LOG_EVERY_S:
            said_at = time.monotonic()
            print(f"Replayed {done / total:.0%}", file=sys.stderr, flush=True)

    yield advance


def _speeds(prefill_speed: float | None, link_speed: str | None) -> Speeds:
    speeds = Speeds()
    if prefill_speed is not None:
        if not 1 <= prefill_speed < math.inf:
            raise ConfigError(f"--prefill-speed must be 1 or more, not {prefill_speed}")
        speeds = replace(speeds, prefill_tokens_per_s=prefill_speed)
    if link_speed is not None:
        size = link_speed.strip().removesuffix("/s")
        if size.endswith(("b", "bps", "bit")):
            raise ConfigError("--link-speed is in bytes a second, not bits: 100 Gb/s is 12.5GB")
        speeds = replace(speeds, link_bytes_per_s=size_option("--link-speed", size))
    return speeds


def _sizing(model: str, dtype: str | None, tp: int, trace: Trace) -> Callable[[int], int]:
    """From one rank's bytes to tokens, as `plan` counts them for the trace's mean prompt."""
    spec = ModelSpec.from_hf(model, dtype=dtype, read_weights=False)
    groups = [group.for_rank(tp) for group in spec.groups]
    blocks = max(1, round(statistics.fmean(len(each.blocks) for each in trace.arrivals)))
    return lambda size: tokens_that_fit(groups, spec.dtype, size, trace.block_tokens, blocks)


def _point(trace: Trace, setup: Setup, advance: Callable[[], None]) -> dict[str, Any]:
    outcome = simulate(trace, setup, advance)
    routed, in_turn = (private_lru(trace, replace(setup, routing=each)) for each in ROUTINGS)
    return {
        "capacity_tokens": setup.capacity_tokens,
        "hit_rate": outcome.hit_rate,
        "max_load_ratio": outcome.max_load_ratio,
        "pulled_tokens": outcome.pulled_tokens,
        "spilled_tokens": outcome.spilled_tokens,
        "pooled_lru_hit_rate": pooled_lru(trace, setup),
        "private_lru_hit_rate": routed.hit_rate,
        "private_lru_round_robin_hit_rate": in_turn.hit_rate,
    }


def _label(point: dict[str, Any], separator: str = " ") -> str:
    size = point["capacity_bytes"]
    return f"{point['capacity_tokens']:,}" + (f"{separator}({format_size(size)})" if size else "")


def _show(report: dict[str, Any], points: list[dict[str, Any]], setup: Setup) -> None:
    total = report["input_tokens"]
    print(
        f"{report['requests']:,} requests with {total:,} input tokens, on {setup.workers} workers "
        f"of {_label(report)} tokens\nRouting: {setup.routing}. Eviction: {setup.eviction}.\n"
    )
    table = Table("Hit rate", box=None, pad_edge=False)
    for point in points:
        table.add_column(_label(point, "\n"), justify="right")
    for field, name in _CACHES.items():
        table.add_row(name, *(f"{point[field]:.1%}" for point in points))
    table.add_row("Unlimited memory", *[f"{report['ceiling']:.1%}"] * len(points))
    Console(highlight=False, width=120).print(table)
    print(
        f"\nThe busiest worker computes {report['max_load_ratio']:.2f} times the mean. Shards pull "
        f"{report['pulled_tokens'] / total:.1%} of the tokens, "
        f"and spill {report['spilled_tokens'] / total:.1%}."
    )
    if not should_pull(1, setup.bytes_per_token, setup.speeds):
        print("At these speeds, computing a prefix is faster than pulling it.")
