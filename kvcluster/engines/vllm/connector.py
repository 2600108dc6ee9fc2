"""The class that vLLM loads. It only passes each call to the half that this process runs."""

import time
from typing import TYPE_CHECKING, Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvcluster.engines.vllm.groups import read_groups
from kvcluster.engines.vllm.log import logger
from kvcluster.engines.vllm.messages import Greeting, SaveReport, Step
from kvcluster.engines.vllm.observer import Observer
from kvcluster.engines.vllm.options import read_options
from kvcluster.engines.vllm.pages import EnginePages
from kvcluster.engines.vllm.scheduler_half import SchedulerHalf
from kvcluster.engines.vllm.worker_half import WorkerHalf

if TYPE_CHECKING:
    _Base = Any
    _SupportsHMA = object
else:
    _Base, _SupportsHMA = base.KVConnectorBase_V1, base.SupportsHMA

_LOG_EVERY_S = 30.0


class KVClusterConnector(_Base, _SupportsHMA):  # type: ignore[misc]
    """vLLM asks for one class in both roles. A process has one half, or else the observer."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = read_options(vllm_config)
        self._block_size, self._groups = read_groups(vllm_config, kv_cache_config, self._options)
        self._scheduler: SchedulerHalf | None = None
        self._observer: Observer | None = None
        self._worker: WorkerHalf | None = None
        self._logged: tuple[float, dict[str, int]] = time.monotonic(), {}

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return bool(extra_config.get("layer_wise"))

    def shutdown(self) -> None:
        self._log_counters()
        for part in (self._scheduler, self._observer, self._worker):
            if part:
                part.close()

    # In the scheduler

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        config, options = self._vllm_config, self._options
        if options.observe_only:
            self._observer = Observer(config, self._block_size, options.trace)
            return
        if config.kv_transfer_config.kv_load_failure_policy != "recompute":
            logger.warning(
                'kvcluster: set kv_load_failure_policy to "recompute", '
                "or a failed load fails its request"
            )
        self._scheduler = SchedulerHalf(
            config, options, self._block_size, self._groups, gpu_block_pool
        )

    def set_xfer_handshake_metadata(self, metadata: dict[int, Greeting]) -> None:
        if self._scheduler:
            self._scheduler.adopt([greeting.weights for greeting in metadata.values()])

    def on_new_request(self, request: Any) -> None:
        if part := self._scheduler or self._observer:
            part.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return (
            self._scheduler.match(request, num_computed_tokens) if self._scheduler else (0, False)
        )

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            block_ids = blocks.get_block_ids() if num_external_tokens else ()
            self._scheduler.allocated(request, block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        if time.monotonic() > self._logged[0] + _LOG_EVERY_S:
            self._log_counters()
        return self._scheduler.step(scheduler_output) if self._scheduler else Step()

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            self._scheduler.hear(connector_output)

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        if self._scheduler:
            self._scheduler.finish(request, block_ids)
        elif self._observer:
            self._observer.finish(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_work

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_saves

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.move_to_new_version()
        return True

    # In each rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if not self._options.observe_only:
            config, groups = self._vllm_config, self._groups
            pages = EnginePages(config, groups, kv_caches, self._kv_cache_config.num_blocks)
            self._worker = WorkerHalf(
                config,
                self._options,
                self._block_size,
                groups,
                pages,
                get_tensor_model_parallel_rank(),
            )

    def get_handshake_metadata(self) -> Greeting | None:
        return self._worker.greet() if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker:
            self._worker.wait_for_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """A save starts once the step is queued, and copies all layers in the background."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended, failed = self._worker.take_loads() if self._worker else (set(), set())
        return base.KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks() if self._worker else set()

    def build_connector_worker_meta(self) -> SaveReport | None:
        return self._worker.take_report() if self._worker else None

    def _log_counters(self) -> None:
        part = self._scheduler or self._observer
        counts = part.counters.snapshot() if part else {}
        if counts != self._logged[1]:
            logger.info("kvcluster: %s", ", ".join(f"{name}={n}" for name, n in counts.items()))
        self._logged = time.monotonic(), counts
