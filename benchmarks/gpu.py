"""Loads on a GPU beside the hardware's limits, and what a shard takes from an engine next to it."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
import typer

import kvcluster
from benchmarks import gpu_contenders, peers
from benchmarks.apart import Apart
from benchmarks.bare_links import bare_nccl, raw_tcp
from benchmarks.paged_engine import NEEDS_GPU, Engine, Prompt, contiguous_copy, has_gpu
from benchmarks.race import Contender, Figure, Rounds, race
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, LLAMA_8B, Shape, model_of
from kvcluster import Cluster
from kvcluster.cli.main import Json

RATIOS = {
    "kernel_vs_copy": ("kernel", "copy"),
    "host_vs_pinned": ("host", "pinned"),
    "pull_vs_nccl": ("pull", "bare_link"),
    "staged_pull_vs_nccl": ("staged_pull", "bare_link"),
    "load_vs_prefill": ("load", "prefill"),
    "engine_rate_idle": ("neighbour_idle", "neighbour_alone"),
    "engine_rate_nccl_pull": ("neighbour_pull", "neighbour_alone"),
    "engine_rate_staged_pull": ("neighbour_staged_pull", "neighbour_alone"),
}
"""Each is the first figure over the second."""


@dataclass(frozen=True)
class Plan:
    """On the device "cpu" every step runs, with TCP for NCCL. That is only for testing them."""

    device: str
    shape: Shape
    num_pages: int
    rounds: int
    matrix_size: int = 4096
    watch_s: float = 0.5

    @property
    def num_bytes(self) -> int:
        return self.num_pages * self.shape.page_bytes


def run(plan: Plan) -> Report:
    report = Report({"tokens": plan.num_pages * BLOCK_SIZE, "request_bytes": plan.num_bytes})
    report.settings["rounds"] = plan.rounds
    if plan.device == "cuda":
        report.hardware["gpu"] = torch.cuda.get_device_name()
    with peers.log_folder() as logs:
        arguments = (plan.device, plan.matrix_size)
        with Apart("benchmarks.neighbour.Neighbour", arguments, logs / "neighbour.log") as process:
            neighbour = _Watched(process, plan)
            # Before, between and after the clusters, since they cannot take turns with it.
            neighbour.at_rest("neighbour_alone")
            seconds = _measure_local(plan)
            for nccl in (True, False):
                neighbour.at_rest("neighbour_alone")
                seconds |= _measure_pulls(plan, neighbour, nccl)
            neighbour.at_rest("neighbour_alone")
    figures = report.figures
    for name, samples in seconds.items():
        figures[name] = Figure.of([plan.num_bytes / each / 1e9 for each in samples], "GB/s of KV")
    for name, rates in neighbour.rates.items():
        figures[name] = Figure.of(rates, "matmuls/s")
    for name, (ours, other) in RATIOS.items():
        report.ratios[name] = figures[ours].median / figures[other].median
    return report


class _Watched:
    """The neighbour, and its rates by what went on meanwhile."""

    def __init__(self, process: Apart, plan: Plan) -> None:
        self.rates: dict[str, list[float]] = {}
        self._process = process
        self._plan = plan

    def at_rest(self, name: str) -> None:
        for _ in range(self._plan.rounds):
            self.during(name, partial(time.sleep, self._plan.watch_s))

    def during(self, name: str, work: Callable[[], object]) -> None:
        self._process.call("start")
        work()
        self.rates.setdefault(name, []).append(self._process.call("stop"))


def _measure_local(plan: Plan) -> dict[str, list[float]]:
    print("measuring local loads", file=sys.stderr)
    pool = {"size": plan.num_bytes + 2 * plan.shape.page_bytes, "host_size": 4 * plan.num_bytes}
    with _cluster(plan, 1, pool, nccl=False) as cluster:
        source, target = (
            Engine(cluster.attach(f"e{n}", node=0), plan.num_pages, n) for n in (0, 1)
        )
        prompt = Prompt(source, plan.num_pages, plan.num_bytes)
        num_tokens = plan.num_pages * BLOCK_SIZE
        contenders = {
            "copy": contiguous_copy(source, target, plan.num_bytes),
            "kernel": gpu_contenders.page_kernel(source, target, plan.shape),
            "pinned": gpu_contenders.pinned_copy(target, plan.num_bytes),
            "host": gpu_contenders.host_tier_load(cluster, prompt, target),
            "prefill": gpu_contenders.prefill(plan.shape, num_tokens, target.cache.device),
            "load": prompt.loading(target, None),  # of the pages that "host" brought up
        }
        return race(contenders, plan.rounds)


def _measure_pulls(plan: Plan, neighbour: _Watched, nccl: bool) -> dict[str, list[float]]:
    name, on_gpu = "pull" if nccl else "staged_pull", plan.device == "cuda"
    print(f"measuring pulls with transfer.nccl {str(nccl).lower()}", file=sys.stderr)
    pool = {"size": 2 * plan.num_bytes + 2 * plan.shape.page_bytes}
    with _cluster(plan, 2, pool, nccl) as cluster:
        # Node 0 has the first GPU, as the neighbour does, and it is a receive that waits.
        far, source = (Engine(cluster.attach(f"e{n}", node=n), plan.num_pages, n) for n in (0, 1))
        prompt = Prompt(source, plan.num_pages, plan.num_bytes)
        if nccl and on_gpu:
            prompt.await_nccl(far)
            cluster.invalidate(weights=source.worker.model.weights)
        gpu_contenders.fragment(cluster, source, plan.num_pages)
        pull = _pulling(cluster, prompt, far, "nccl" if nccl and on_gpu else "tcp")
        with contextlib.ExitStack() as stack:
            contenders = {name: pull}
            if nccl:
                gpus = source.cache.get_device(), far.cache.get_device()
                link = bare_nccl(plan.num_bytes, *gpus) if on_gpu else raw_tcp(plan.num_bytes)
                contenders["bare_link"] = stack.enter_context(link)
            seconds = race(contenders, plan.rounds)
        watched = replace(pull, run=partial(neighbour.during, f"neighbour_{name}", pull.run))
        race({name: watched}, plan.rounds)
        if nccl:
            neighbour.at_rest("neighbour_idle")
        return seconds


def _pulling(cluster: Cluster, prompt: Prompt, engine: Engine, transport: str) -> Contender:
    loading = prompt.loading(engine, transport)

    def prepare() -> None:
        cluster.invalidate(salt=prompt.salt)  # so that the next save takes the same holes
        prompt.save_anew()
        loading.prepare()

    return replace(loading, prepare=prepare)


@contextlib.contextmanager
def _cluster(plan: Plan, nodes: int, pool: Mapping[str, int], nccl: bool) -> Iterator[Cluster]:
    config: dict[str, Any] = {
        "block_size": BLOCK_SIZE,
        "pool": {**pool, "device": plan.device},
        "transfer": {"nccl": nccl, "max_nccl_links": 1},
        "cache": {"spill": False, "pull": "always"},
    }
    with kvcluster.local(model_of(plan.shape), nodes=nodes, config=config) as cluster:
        yield cluster


def command(
    blocks: Annotated[int, typer.Option(min=1, help="Blocks of 16 tokens in a request.")] = 512,
    rounds: Rounds = 7,
    as_json: Json = False,
) -> None:
    """The page kernel, the host tier, pulls, a load against a prefill, and a neighbour's rate."""
    if has_gpu():
        run(Plan("cuda", LLAMA_8B, blocks, rounds)).show(as_json)
    else:
        print(f"nothing was measured: this benchmark {NEEDS_GPU}", file=sys.stderr)
        Report({}, not_measured=dict.fromkeys(RATIOS, NEEDS_GPU)).show(as_json)
