"""The parts of the `gpu` benchmark. Each starts a cluster of its own, and returns its figures."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import kvcluster
from benchmarks import gpu_contenders
from benchmarks.bare_links import bare_nccl, raw_tcp
from benchmarks.gpu_contenders import await_page_locks, fresh_load, pinned_copy
from benchmarks.neighbour import Neighbour, Watch
from benchmarks.paged_engine import Engine, Prompt, contiguous_copy
from benchmarks.race import Contender, Figure, race
from benchmarks.shapes import BLOCK_SIZE, Shape, model_of
from kvcluster import Cluster

LONG_PAGES = 8192
_POOLS_IN_A_LONG_PROMPT = 8
_MIN_POOL_PAGES = 4
_SPARE_PAGES = 2
MIN_LONG_PAGES = _POOLS_IN_A_LONG_PROMPT * _MIN_POOL_PAGES

Figures = dict[str, Figure]


@dataclass(frozen=True)
class Plan:
    """On the device "cpu" every step runs, with TCP for NCCL. That is only for testing them."""

    device: str
    shape: Shape
    num_pages: int
    rounds: int
    long_pages: int = LONG_PAGES
    matrix_size: int = 4096
    watch_s: float = 0.5

    @property
    def num_bytes(self) -> int:
        return self.num_pages * self.shape.page_bytes

    @property
    def long_pool_pages(self) -> int:
        return self.long_pages // _POOLS_IN_A_LONG_PROMPT

    @property
    def link(self) -> str:
        """The transport between nodes, with `transfer.nccl` on."""
        return "nccl" if self.device == "cuda" else "tcp"


def pool_loads(plan: Plan) -> Figures:
    with _cluster(plan, 1, {"size": plan.num_pages + _SPARE_PAGES}, nccl=False) as cluster:
        source, target = (
            Engine(cluster.attach(f"e{n}", node=0), plan.num_pages, n) for n in (0, 1)
        )
        prompt = Prompt(source, plan.num_pages, plan.num_bytes)
        num_tokens = plan.num_pages * BLOCK_SIZE
        contenders = {
            "copy": contiguous_copy(source, target, plan.num_bytes),
            "kernel": gpu_contenders.page_kernel(source, target, plan.shape),
            "prefill": gpu_contenders.prefill(plan.shape, num_tokens, target.cache.device),
            "load": fresh_load(cluster, prompt, target, None),
        }
        return _speeds(race(contenders, plan.rounds), plan.num_bytes)


def pool_pulls(plan: Plan, neighbour: Watch, nccl: bool) -> Figures:
    name, transport = ("pull", plan.link) if nccl else ("staged_pull", "tcp")
    with _cluster(plan, 2, {"size": 2 * plan.num_pages + _SPARE_PAGES}, nccl) as cluster:
        # Node 0 has the first GPU, as the neighbour does, and it is a receive that waits.
        far, source = (Engine(cluster.attach(f"e{n}", node=n), plan.num_pages, n) for n in (0, 1))
        prompt = Prompt(source, plan.num_pages, plan.num_bytes)
        if transport == "nccl":
            prompt.await_nccl(far)
            cluster.invalidate(weights=source.worker.model.weights)
        gpu_contenders.fragment(cluster, source, plan.num_pages)
        pull = fresh_load(cluster, prompt, far, transport)
        with contextlib.ExitStack() as stack:
            contenders = {name: pull}
            if nccl:
                contenders["bare_link"] = stack.enter_context(_bare(source, far, plan.num_bytes))
            seconds = race(contenders, plan.rounds)
        watched = replace(pull, run=partial(neighbour.during, f"neighbour_{name}", pull.run))
        race({name: watched}, plan.rounds)
        if nccl:
            neighbour.at_rest("neighbour_idle", plan.rounds)
        return _speeds(seconds, plan.num_bytes)


def host_tier(plan: Plan) -> Figures:
    """The prompt is twice the pool. So it is saved straight to the host tier, and a pull of it
    streams through the other shard's window."""
    num_pages = max(plan.num_pages, 2 * _MIN_POOL_PAGES)
    num_bytes = num_pages * plan.shape.page_bytes
    pages = {"size": num_pages // 2, "host_size": 2 * num_pages}
    with _cluster(plan, 2, pages, nccl=True) as cluster:
        source, far = (Engine(cluster.attach(f"e{n}", node=n), num_pages, n) for n in (0, 1))
        near = Engine(source.worker, num_pages, 2)
        for engine in (source, far):
            await_page_locks(engine)
        prompt = Prompt(source, num_pages, num_bytes)
        if plan.link == "nccl":
            prompt.await_nccl(far)
            cluster.invalidate(weights=source.worker.model.weights)
        with _bare(source, far, num_bytes) as bare_link:
            contenders = {
                "pinned": pinned_copy(source, near, num_bytes),
                "host": fresh_load(cluster, prompt, near, "host"),
                "host_pull": fresh_load(cluster, prompt, far, plan.link),
                "host_bare_link": bare_link,
            }
            return _speeds(race(contenders, plan.rounds), num_bytes)


def long_prompt(plan: Plan) -> Figures:
    """Loads a prompt of many times the pool, alone and while the engine computes."""
    num_bytes = plan.long_pages * plan.shape.page_bytes
    pages = {"size": plan.long_pool_pages, "host_size": plan.long_pages + _SPARE_PAGES}
    with _cluster(plan, 1, pages, nccl=False) as cluster:
        worker = cluster.attach("engine", node=0)  # only one, since each page-locks the tier
        source, target = (Engine(worker, plan.long_pages, n) for n in (0, 1))
        await_page_locks(source)
        load = fresh_load(cluster, Prompt(source, plan.long_pages, num_bytes), target, "host")
        matmuls = Neighbour(plan.device, plan.matrix_size)
        engine = Watch(matmuls.start, matmuls.stop, plan.watch_s)

        def rest() -> None:
            target.clear()
            engine.at_rest("engine_alone")

        contenders = {
            "long_pinned": pinned_copy(source, target, num_bytes),
            "long": load,
            "long_while_computing": Contender(
                partial(engine.during, "engine_host_load", load.run), rest, load.is_correct
            ),
        }
        speeds = _speeds(race(contenders, plan.rounds), num_bytes)
    return speeds | rates({name: each[1:] for name, each in engine.rates.items()})  # no warm-up


def rates(samples: Mapping[str, list[float]]) -> Figures:
    return {name: Figure.of(each, "matmuls/s") for name, each in samples.items()}


def _speeds(seconds: Mapping[str, list[float]], num_bytes: int) -> Figures:
    return {
        name: Figure.of([num_bytes / each / 1e9 for each in samples], "GB/s of KV")
        for name, samples in seconds.items()
    }


def _bare(source: Engine, far: Engine, size: int) -> contextlib.AbstractContextManager[Contender]:
    if source.cache.is_cuda:
        return bare_nccl(size, source.cache.get_device(), far.cache.get_device())
    return raw_tcp(size)


@contextlib.contextmanager
def _cluster(plan: Plan, nodes: int, pages: Mapping[str, int], nccl: bool) -> Iterator[Cluster]:
    """`pages` gives the sizes in the config's `pool` section, in pages."""
    sizes = {key: count * plan.shape.page_bytes for key, count in pages.items()}
    config: dict[str, Any] = {
        "block_size": BLOCK_SIZE,
        "pool": {**sizes, "device": plan.device},
        "transfer": {"nccl": nccl, "max_nccl_links": 1},
        "cache": {"spill": False, "pull": "always"},
        "timeouts": {"index_s": 2, "call_s": 10},  # a slow call is to be measured, not given up
    }
    with kvcluster.local(model_of(plan.shape), nodes=nodes, config=config) as cluster:
        yield cluster
