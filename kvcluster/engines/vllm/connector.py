"""The class that vLLM loads. It only passes each call to the half that this process runs."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.worker.worker_base import WorkerBase

from kvcluster.engines.vllm.groups import CacheGroup, read_groups, scheduler_block_size
from kvcluster.engines.vllm.internals import require_caller
from kvcluster.engines.vllm.log import logger
from kvcluster.engines.vllm.messages import Report, Step
from kvcluster.engines.vllm.observer import Observer
from kvcluster.engines.vllm.options import read_options
from kvcluster.engines.vllm.rank_setup import set_up_rank
from kvcluster.engines.vllm.refusals import ONLY_FULL_ATTENTION, is_uncacheable, require_servable
from kvcluster.engines.vllm.releases.engine import IS_TESTED, TESTED
from kvcluster.engines.vllm.scheduler_half import SchedulerHalf
from kvcluster.engines.vllm.worker_half import WorkerHalf
from kvcluster.errors import ConfigError, one_line

if TYPE_CHECKING:
    _Base = Any
    _SupportsHMA = object
else:
    _Base, _SupportsHMA = base.KVConnectorBase_V1, base.SupportsHMA

_LOG_EVERY_S = 30.0


class KVClusterConnector(_Base, _SupportsHMA):  # type: ignore[misc]
    """vLLM asks for one class in both roles. A process has one half, the observer, or neither."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = read_options(vllm_config)
        self._block_size = 0
        self._groups: list[CacheGroup] = []
        self._scheduler: SchedulerHalf | None = None
        self._observer: Observer | None = None
        self._worker: WorkerHalf | None = None
        self._logged: tuple[float, dict[str, int]] = time.monotonic(), {}
        self._has_failed = False
        if not IS_TESTED and role == base.KVConnectorRole.SCHEDULER:
            logger.warning("kvcluster is tested on vLLM %s, not on %s", TESTED, vllm.__version__)
        with self._uncached_if_untested():
            self._read_groups()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return bool(extra_config.get("layer_wise"))

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    def shutdown(self) -> None:
        self._log_counters()
        for part in (self._scheduler, self._observer, self._worker):
            if part:
                part.close()

    # In the scheduler

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        config, options = self._vllm_config, self._options
        if options.observe_only and self._block_size:
            self._observer = Observer(config, self._block_size, options.trace)
        if not self._groups:
            return
        with self._uncached_if_untested():
            scheduler = require_caller(SchedulerInterface)
            # Under a MultiConnector, ours is a child's config, and the policy is the parent's.
            if scheduler.vllm_config.kv_transfer_config.kv_load_failure_policy != "recompute":
                logger.warning(
                    'kvcluster: set kv_load_failure_policy to "recompute", '
                    "or a failed load fails its request"
                )
            self._scheduler = SchedulerHalf(
                config, options, self._block_size, self._groups, scheduler
            )

    def on_new_request(self, request: Any) -> None:
        if part := self._scheduler or self._observer:
            with self._uncached_on_error():
                part.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        with self._uncached_on_error():
            return self._scheduler is not None and self._scheduler.may_load_async(request)
        return False

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._scheduler:
            with self._uncached_on_error():
                return self._scheduler.match(request, num_computed_tokens)
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            with self._uncached_on_error():
                self._scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        """vLLM's label `device` means its own prefix cache, so a shard's pool counts as `host`."""
        from vllm.v1.metrics.cache_hit_source import CacheHitSource  # an untested vLLM may lack it

        sources = {"host": num_external_tokens}
        if self._scheduler:
            sources = self._scheduler.sources_of(request, num_external_tokens)
        return {CacheHitSource(label): tokens for label, tokens in sources.items() if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        if time.monotonic() > self._logged[0] + _LOG_EVERY_S:
            self._log_counters()
        if self._scheduler is None:
            return Step()
        with self._uncached_on_error():
            self._scheduler.plan_step(scheduler_output)
        return self._scheduler.take_step()

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            with self._uncached_on_error():
                self._scheduler.hear(connector_output)

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        with self._uncached_on_error():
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
            with self._uncached_on_error():
                self._scheduler.note_connector_reset()
        return True

    # In each rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if not self._groups:
            return
        options, groups, num_blocks = self._options, self._groups, self._kv_cache_config.num_blocks
        with self._uncached_if_untested():
            worker = require_caller(WorkerBase)
            require_servable(worker.vllm_config)
            setup = set_up_rank(worker, groups, kv_caches, num_blocks, options.weights)
            self._worker = WorkerHalf(options, self._block_size, groups, setup)
        if self._worker:
            self._worker.attach()

    def get_handshake_metadata(self) -> None:
        """vLLM asks after its warm-up. An answer could reach another connector in our place."""
        if self._worker:
            self._worker.note_warmed_up()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """What a MultiConnector passes here is another connector's."""

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker:
            self._worker.layer_loads.wait(layer_name)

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
        return self._worker.layer_loads.finish() if self._worker else set()

    def build_connector_worker_meta(self) -> Report | None:
        if self._worker:
            return self._worker.take_report()
        return Report(is_off=True) if self._has_failed else None

    def _read_groups(self) -> None:
        config, caches, options = self._vllm_config, self._kv_cache_config, self._options
        if is_uncacheable(config):
            logger.info("kvcluster: this model's pooling needs every token, so nothing is cached")
            return
        self._block_size = scheduler_block_size(config, caches)
        if not options.observe_only:
            groups = read_groups(config, caches)
            if options.layer_wise and (len(caches.kv_cache_groups) > 1 or groups[0].kind != "full"):
                raise ConfigError(ONLY_FULL_ATTENTION)
            self._groups = groups

    def _uncached_if_untested(self) -> contextlib.AbstractContextManager[None]:
        """At the start, an error refuses the engine, unless its release of vLLM is untested."""
        return contextlib.nullcontext() if IS_TESTED else self._uncached_on_error()

    @contextlib.contextmanager
    def _uncached_on_error(self) -> Iterator[None]:
        """An error turns the cache off, and the engine goes on without it."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                logger.warning(
                    "kvcluster %s vLLM %s, so this engine serves uncached: %s",
                    "has failed under" if IS_TESTED else "does not fit",
                    vllm.__version__,
                    one_line(error),
                    exc_info=IS_TESTED,
                )
            self._has_failed = True
            if self._scheduler:
                self._scheduler.stop()

    def _log_counters(self) -> None:
        part = self._scheduler or self._observer
        counts = part.counters.snapshot() if part else {}
        if counts != self._logged[1]:
            logger.info("kvcluster: %s", ", ".join(f"{name}={n}" for name, n in counts.items()))
        self._logged = time.monotonic(), counts
