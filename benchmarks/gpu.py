"""Loads on a GPU beside the hardware's limits, and what a shard takes from an engine next to it."""

import gc
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import typer

from benchmarks import gpu_parts, peers
from benchmarks.apart import Apart
from benchmarks.gpu_parts import LONG_PAGES, MIN_LONG_PAGES, Figures, Plan
from benchmarks.neighbour import Watch
from benchmarks.paged_engine import NEEDS_GPU, has_gpu
from benchmarks.race import BenchmarkError, Rounds
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, LLAMA_8B, Shape
from kvcluster.cli.main import Json
from kvcluster.errors import one_line

RATIOS = {
    "kernel_vs_copy": ("kernel", "copy"),
    "host_vs_pinned": ("host", "pinned"),
    "long_vs_pinned": ("long", "long_pinned"),
    "pull_vs_nccl": ("pull", "bare_link"),
    "staged_pull_vs_nccl": ("staged_pull", "bare_link"),
    "host_pull_vs_nccl": ("host_pull", "host_bare_link"),
    "load_vs_prefill": ("load", "prefill"),
    "engine_rate_idle": ("neighbour_idle", "neighbour_alone"),
    "engine_rate_nccl_pull": ("neighbour_pull", "neighbour_alone"),
    "engine_rate_staged_pull": ("neighbour_staged_pull", "neighbour_alone"),
    "engine_rate_host_load": ("engine_host_load", "engine_alone"),
}
"""Each is the first figure over the second."""

ON_CPU = Plan(
    "cpu", Shape(2, 1, 8), 4, rounds=1, long_pages=MIN_LONG_PAGES, matrix_size=64, watch_s=0.01
)


def run(plan: Plan) -> Report:
    """A part that fails leaves its ratios under `not_measured`, and the other parts still run."""
    report = Report(
        {
            "device": plan.device,
            "tokens": plan.num_pages * BLOCK_SIZE,
            "request_bytes": plan.num_bytes,
            "long_tokens": plan.long_pages * BLOCK_SIZE,
            "long_pool_bytes": plan.long_pool_pages * plan.shape.page_bytes,
            "rounds": plan.rounds,
        }
    )
    if plan.device == "cuda":
        report.hardware["gpu"] = torch.cuda.get_device_name()
    figures, failures = report.figures, []
    with peers.log_folder() as logs:
        arguments = (plan.device, plan.matrix_size)
        with Apart("benchmarks.neighbour.Neighbour", arguments, logs / "neighbour.log") as process:
            start, stop = (partial(process.call, method) for method in ("start", "stop"))
            neighbour = Watch(start, stop, plan.watch_s)
            for name, part in _parts(plan, neighbour).items():
                try:
                    figures |= _measure(name, part)
                except Exception as error:
                    traceback.print_exc()
                    failures.append(f"{name} failed: {one_line(error)}")
                gc.collect()  # the next part needs the GPU memory of this one's engines
                torch.cuda.empty_cache()
    figures |= gpu_parts.rates(neighbour.rates)
    for name, (ours, other) in RATIOS.items():
        if ours in figures and other in figures:
            report.ratios[name] = figures[ours].median / figures[other].median
        else:
            report.not_measured[name] = "; ".join(failures)
    return report


def _parts(plan: Plan, neighbour: Watch) -> dict[str, Callable[[], Figures]]:
    def pulls(nccl: bool) -> Figures:
        # Before and after the cluster, since it cannot take turns with the neighbour.
        neighbour.at_rest("neighbour_alone", plan.rounds)
        figures = gpu_parts.pool_pulls(plan, neighbour, nccl)
        neighbour.at_rest("neighbour_alone", plan.rounds)
        return figures

    return {
        "loads from the pool": partial(gpu_parts.pool_loads, plan),
        "pulls with transfer.nccl true": partial(pulls, True),
        "pulls with transfer.nccl false": partial(pulls, False),
        "loads and pulls from a host tier": partial(gpu_parts.host_tier, plan),
        # Last, since torch keeps its page-locked copy of the prompt until the process ends.
        "a long prompt's loads": partial(gpu_parts.long_prompt, plan),
    }


def _measure(name: str, part: Callable[[], Figures]) -> Figures:
    """Logs the figures at once, so that a run that is cut short still leaves some."""
    print(f"measuring {name}", file=sys.stderr)
    began_at = time.monotonic()
    figures = part()
    for figure, each in figures.items():
        print(f"  {figure}: {each.median:.4g} {each.unit}", file=sys.stderr)
    print(f"  that took {time.monotonic() - began_at:.0f} s", file=sys.stderr)
    return figures


def command(
    blocks: Annotated[int, typer.Option(min=1, help="Blocks of 16 tokens in a request.")] = 512,
    long_blocks: Annotated[
        int, typer.Option(min=MIN_LONG_PAGES, help="Blocks in the prompt of 8 times the pool.")
    ] = LONG_PAGES,
    rounds: Rounds = 7,
    on_cpu: Annotated[
        bool, typer.Option("--cpu", help="Only test the steps: on CPU shards, once, at tiny sizes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """The page kernel, the host tier, pulls, a load against a prefill, and an engine's rate."""
    if not (on_cpu or has_gpu()):
        print(f"nothing was measured: this benchmark {NEEDS_GPU}", file=sys.stderr)
        Report({}, not_measured=dict.fromkeys(RATIOS, NEEDS_GPU)).show(as_json)
        return
    report = run(ON_CPU if on_cpu else Plan("cuda", LLAMA_8B, blocks, rounds, long_blocks))
    report.show(as_json)
    if report.not_measured:
        raise BenchmarkError(next(iter(report.not_measured.values())))
