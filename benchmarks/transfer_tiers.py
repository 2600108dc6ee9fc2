"""The part of `transfer` that has a small pool over a large host tier."""

import contextlib
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import kvcluster
from benchmarks.paged_engine import Engine, Prompt
from benchmarks.race import BenchmarkError, Contender, Figure, race, rested
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, Shape, model_of
from kvcluster import Cluster, Request
from kvcluster.config.sizes import format_size

_POOLS_PER_LONG_HIT = 8
_RATIOS = {
    "host_tier_vs_pool": ("host_tier", "pool"),
    "neighbour_host_vs_pool": ("neighbour_host", "pool"),
    "long_vs_short": ("long", "short"),
}


def measure(
    report: Report, shape: Shape, suffix: str, num_bytes: int, on_gpu: bool, rounds: int
) -> None:
    """The pool holds a quarter of `num_bytes`. Every request but the long one just fills it."""
    short_pages = max(num_bytes // shape.page_bytes // 4, 1)
    long_pages = _POOLS_PER_LONG_HIT * short_pages
    print(f"measuring {format_size(shape.page_bytes)} pages in host tiers", file=sys.stderr)
    with _deployment(shape, short_pages, 2 * long_pages, on_gpu) as cluster:
        source, local, near, far = _engines(cluster, short_pages, (0, 0), (0, 0), (0, 1), (1, 0))
        long_source, long_far = _engines(cluster, long_pages, (0, 0), (1, 0))
        short = Prompt(source, short_pages, short_pages * shape.page_bytes)
        long = Prompt(long_source, long_pages, long_pages * shape.page_bytes)
        link = "nccl" if on_gpu else "tcp"
        if on_gpu:
            short.await_nccl(far)

        def save_to_the_host_tier() -> None:
            """Another prompt then takes the pool, which is left with none of this one."""
            short.save_anew()
            local.worker.save(Request(short.tokens, salt=uuid.uuid4().hex), local.kv)

        def save_for_a_pull() -> None:
            """The puller's pool is emptied, so that it keeps the hit and does not stream it."""
            cluster.invalidate(weights=source.worker.model.weights)
            short.save_anew()

        contenders = {
            "pool": _after(short.save_anew, short.loading(local, None)),
            "host_tier": _after(save_to_the_host_tier, short.loading(local, "host")),
            "neighbour_host": _after(save_to_the_host_tier, short.loading(near, "mapped")),
            "short": _after(save_for_a_pull, short.loading(far, link)),
            "long": _after(long.save_anew, long.loading(long_far, link)),
        }
        for name, seconds in race(contenders, rounds).items():
            size = (long_pages if name == "long" else short_pages) * shape.page_bytes
            report.figures[name + suffix] = Figure.of([size / s / 1e9 for s in seconds], "GB/s")
    for name, pair in _RATIOS.items():
        ours, other = (report.figures[each + suffix].median for each in pair)
        report.ratios[name + suffix] = ours / other


def measure_memory(report: Report, shape: Shape, num_bytes: int, on_gpu: bool) -> None:
    """Gives how far a remote load raises the peak resident memory of its engine and its shard,
    for a hit of half of `num_bytes` and for one ten times as long. Both exceed the pool."""
    short_pages = max(num_bytes // shape.page_bytes // 2, 2)
    print("measuring a load's extra memory", file=sys.stderr)
    with _deployment(shape, short_pages // 2, 10 * short_pages, on_gpu, 1) as cluster:
        pids = ["self", *(str(s["pid"]) for s in cluster.status()["shards"] if s["node"] == 1)]
        for num_pages in (short_pages, 10 * short_pages):
            source, far = _engines(cluster, num_pages, (0, 0), (1, 0))
            prompt = Prompt(source, num_pages, num_pages * shape.page_bytes)
            if on_gpu:
                prompt.await_nccl(far)
            load, samples = prompt.loading(far, "nccl" if on_gpu else "tcp"), []
            for _ in range(1 + 3):  # in the first round, the engine is still mapping the tiers
                prompt.save_anew()
                load.prepare()
                samples.append(_peak_growth(pids, load.run) / 2**20)
                if not load.is_correct():
                    raise BenchmarkError("a long load gave a wrong result")
            name = f"extra_memory_{num_pages * BLOCK_SIZE}_tokens"
            report.figures[name] = Figure.of(samples[1:], "MiB")


@contextlib.contextmanager
def _deployment(
    shape: Shape, pool_pages: int, host_pages: int, on_gpu: bool, shards_per_node: int = 2
) -> Iterator[Cluster]:
    size, host_size = ((pages + 2) * shape.page_bytes for pages in (pool_pages, host_pages))
    config = {
        "block_size": BLOCK_SIZE,
        "pool": {"size": size, "host_size": host_size, "device": "cuda" if on_gpu else "cpu"},
        "placement": {"shards_per_node": shards_per_node},
        "transfer": {"max_nccl_links": 2},
        "cache": {"spill": False, "pull": "always"},
    }
    with kvcluster.local(model_of(shape), nodes=2, config=config) as cluster:
        yield cluster


def _engines(cluster: Cluster, num_pages: int, *places: tuple[int, int]) -> list[Engine]:
    return [
        Engine(cluster.attach(f"{num_pages}-{seed}", node=node, shard=shard), num_pages, seed)
        for seed, (node, shard) in enumerate(places)
    ]


def _after(save: Callable[[], None], load: Contender) -> Contender:
    def prepare() -> None:
        save()
        load.prepare()

    return rested(replace(load, prepare=prepare))


def _peak_growth(pids: list[str], run: Callable[[], object]) -> int:
    def peak_bytes() -> int:
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", each)[0]) for each in statuses)

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts again from now
    before = peak_bytes()
    run()
    return peak_bytes() - before
