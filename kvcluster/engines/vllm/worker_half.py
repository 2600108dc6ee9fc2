"""The connector in one rank's process: it moves the bytes."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import Any

import torch

from kvcluster.client.adapters import WorkerControls
from kvcluster.client.cluster import Cluster
from kvcluster.client.layer_load import LayerLoad
from kvcluster.client.worker import Worker
from kvcluster.copy.torch_cuda import mark, side_stream
from kvcluster.engines.vllm.groups import CacheGroup
from kvcluster.engines.vllm.identity import identify_weights
from kvcluster.engines.vllm.link import Link
from kvcluster.engines.vllm.log import logger
from kvcluster.engines.vllm.messages import Greeting, Load, Save, SaveReport, Step
from kvcluster.engines.vllm.options import Options
from kvcluster.engines.vllm.pages import EnginePages
from kvcluster.errors import UnavailableError, one_line
from kvcluster.keys.parallel import Rank
from kvcluster.pool.parts import window_blocks
from kvcluster.store.hits import needed

_LOAD_THREADS = 4
_IDLE_WAIT_S = 0.01  # the most that a request which arrives meanwhile is delayed


class WorkerHalf:
    """Only the engine's thread calls it. It waits for the cluster only layer-wise, or when idle."""

    def __init__(
        self,
        vllm_config: Any,
        options: Options,
        block_size: int,
        groups: Sequence[CacheGroup],
        pages: EnginePages,
        tp_rank: int,
    ) -> None:
        self._options = options
        self._block_size = block_size
        self._groups = groups
        self._pages = pages
        self._gpu = pages.device.index if pages.device.type == "cuda" else None
        self._rank = Rank(tp=vllm_config.parallel_config.tensor_parallel_size, tp_rank=tp_rank)
        self._weights = identify_weights(vllm_config, options.weights)
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "kvcluster-load")
        self._saver = ThreadPoolExecutor(1, "kvcluster-save")
        self._loading: dict[str, Future[bool]] = {}
        self._saving: deque[tuple[int, Future[bool]]] = deque()
        self._layer_loads: list[tuple[Load, LayerLoad | None]] = []
        self._holds = contextlib.ExitStack()
        self._unawaited: set[str] = set()
        self._bad_blocks: set[int] = set()
        self._is_suspect = False
        self._before_forward: torch.cuda.Event | None = None
        self._adapters: dict[str, str] = {}
        self._link = Link(
            options,
            self._attach,
            lambda worker: WorkerControls(worker).is_serving(),
            is_quiet=tp_rank > 0 or not self._weights,
        )
        self._link.start()

    def greet(self) -> Greeting:
        """vLLM asks once, after it has captured its CUDA graphs, which an attach could upset."""
        self._link.keep_up()
        return Greeting(self._weights)

    def begin_step(self, step: Step) -> None:
        """vLLM has zeroed this step's new blocks, and has not yet queued its forward pass.

        That pass touches no block of a load that starts in this step, so loads wait only for this.
        """
        self._before_forward = mark(self._gpu) if step.loads else None

    def start_loads(self, step: Step) -> None:
        if step.weights:
            self._weights = step.weights
            self._saver.submit(self._move)  # before this step's saves, on their thread
        self._adapters = self._adapters if step.adapters is None else step.adapters
        if worker := self._link.current:
            WorkerControls(worker).add_counts(step.counts)
            if step.adapters is not None:
                WorkerControls(worker).list_adapters(step.adapters)
            for sample in step.prefills:
                worker.report_prefill(*sample)
        for load in step.loads:
            if self._options.layer_wise:
                self._start_layers(load)
            else:
                self._loading[load.request_id] = self._submit(
                    self._loaders, self._before_forward, self._load, load
                )
        if step.is_idle:
            # Between steps vLLM spins, and each time a loader needs the GIL it then waits 5 ms.
            wait(self._loading.values(), _IDLE_WAIT_S, FIRST_COMPLETED)

    def wait_for_layer(self, name: str) -> None:
        if name in self._unawaited:
            self._unawaited.remove(name)
            for _, layers in self._layer_loads:
                if layers:  # a failure is dealt with after the step, which must run regardless
                    layers.wait(self._pages.layer_numbers[name])

    def start_saves(self, step: Step) -> None:
        self._finish_layers()
        is_suspect, self._is_suspect = self._is_suspect, False
        for save in step.saves:
            since = time.monotonic() - save.age_s
            work = (lambda *_: False) if is_suspect else self._save
            self._saving.append(
                (save.number, self._submit(self._saver, mark(self._gpu), work, save, since))
            )

    def take_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose load has ended, and those of them that failed. Each comes once."""
        ended = {name: future for name, future in self._loading.items() if future.done()}
        for name in ended:
            del self._loading[name]
        return set(ended), {name for name, future in ended.items() if not future.result()}

    def take_bad_blocks(self) -> set[int]:
        self._finish_layers()  # with speculation, vLLM asks for these before it starts saves
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_report(self) -> SaveReport | None:
        ended: Counter[int] = Counter()
        while self._saving and self._saving[0][1].done():
            ended[self._saving.popleft()[0]] = 1
        return SaveReport(ended) if ended else None

    def close(self) -> None:
        self._loaders.shutdown()
        self._saver.shutdown()
        self._link.close()

    def _attach(self, cluster: Cluster) -> Worker:
        options = self._options
        if self._weights is None:
            raise UnavailableError("the scheduler has not named the weights yet")
        with torch.cuda.device(-1 if self._gpu is None else self._gpu):
            worker = cluster.attach(
                options.name or "",
                node=options.node,
                model=self._pages.model,
                weights=self._weights,
                rank=self._rank,
                block_size=self._block_size,
                endpoint=options.endpoint,
                labels=options.labels,
            )
        controls = WorkerControls(worker)
        controls.count_own_requests()
        controls.publish_in_background()
        controls.list_adapters(self._adapters)
        return worker

    def _move(self) -> None:
        self._link.drop()
        self._link.renew()

    def _worker(self, weights: str | None) -> Worker | None:
        worker = self._link.current
        return worker if worker and worker.model.weights == weights else None

    def _submit(
        self,
        threads: ThreadPoolExecutor,
        after: torch.cuda.Event | None,
        work: Callable[..., bool],
        *arguments: object,
    ) -> Future[bool]:
        """Runs after the engine's GPU work that `after` marks, under the weights of this moment."""
        stream: AbstractContextManager[object] = side_stream(self._gpu, after)
        weights = self._weights

        def run() -> bool:
            try:
                worker = self._worker(weights)
                with stream:
                    return worker is not None and work(worker, *arguments)
            except Exception as error:
                logger.warning("kvcluster: a transfer failed: %s", one_line(error))
                return False

        return threads.submit(run)

    def _load(self, worker: Worker, load: Load) -> bool:
        with worker.hold(load.request, max_tokens=load.stop) as hit:
            return (
                hit.tokens
                == load.stop
                == hit.read(self._pages.paged(load.block_ids), start=load.start)
            )

    def _save(self, worker: Worker, save: Save, since: float) -> bool:
        step = max(WorkerControls(worker).boundary_interval // self._block_size, 1)
        block_ids = [
            _tails_only(
                ids,
                window_blocks(group.window, self._block_size),
                [*save.boundaries, *range(step, len(ids) + 1, step)],
            )
            if group.window
            else ids
            for group, ids in zip(self._groups, save.block_ids, strict=True)
        ]
        return worker.save(save.request, self._pages.paged(block_ids), since=since) > 0

    def _start_layers(self, load: Load) -> None:
        worker, layers = self._worker(self._weights), None
        try:
            hit = (
                self._holds.enter_context(worker.hold(load.request, max_tokens=load.stop))
                if worker
                else None
            )
            if hit and hit.tokens == load.stop:
                layers = hit.read_layers(self._pages.paged(load.block_ids), start=load.start)
        except Exception as error:
            logger.warning("kvcluster: a transfer failed: %s", one_line(error))
        self._layer_loads.append((load, layers))
        self._unawaited = set(self._pages.layer_numbers)

    def _finish_layers(self) -> None:
        last = len(self._pages.layer_numbers) - 1
        for load, layers in self._layer_loads:
            # A layer that never asked may have been computed before its KV landed.
            if not (layers and layers.wait(last)) or self._unawaited:
                ids = load.block_ids[0][load.start // self._block_size :]
                self._bad_blocks.update(each for each in ids if each is not None)
                self._is_suspect = True  # so none of this step's saves is made
        self._layer_loads.clear()
        self._holds.close()


def _tails_only(
    ids: Sequence[int | None], tail: int, boundaries: Sequence[int]
) -> list[int | None]:
    kept = {block for boundary in boundaries for block in needed(tail, boundary)}
    return [each if block in kept else None for block, each in enumerate(ids)]
