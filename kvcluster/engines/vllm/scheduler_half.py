"""The connector in vLLM's scheduler: it decides what to load and save, and moves no bytes."""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvcluster.engines.vllm.groups import CacheGroup
from kvcluster.engines.vllm.identity import fresh_version
from kvcluster.engines.vllm.log import logger
from kvcluster.engines.vllm.matching import Match, Matcher
from kvcluster.engines.vllm.messages import Load, Save, Step
from kvcluster.engines.vllm.options import Options
from kvcluster.engines.vllm.prefills import Prefills
from kvcluster.engines.vllm.requests import Adapters, to_request
from kvcluster.engines.vllm.saves import SavesInFlight
from kvcluster.engines.vllm.tainted import TaintedBlocks
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters

_STEP_WAIT_S = 0.005  # about a lookup's time; skipping a request instead costs it a whole step
_LOOKUP_S = 2.0
_ANSWER_GOOD_S = 5.0


@dataclass
class _Tracked:
    request: Any
    began_at: float = field(default_factory=time.monotonic)
    answer: Future[Match] | None = None
    asked_at: float = 0.0
    promised: tuple[int, int, Request] | None = None
    may_load: bool = True
    may_save: bool = True
    has_run: bool = False
    """Its blocks hold what `num_computed_tokens` says, which is not so while it loads."""
    saved_blocks: int = 0
    otherwise: str = "misses.engine"
    is_counted: bool = False


class SchedulerHalf:
    def __init__(
        self,
        vllm_config: Any,
        options: Options,
        block_size: int,
        groups: Sequence[CacheGroup],
        block_pool: Any,
    ) -> None:
        transfer = vllm_config.kv_transfer_config
        self.counters = Counters()
        self._loads_on, self._saves_on = transfer.is_kv_consumer, transfer.is_kv_producer
        self._is_async = not options.layer_wise
        self._block_size = block_size
        self._groups = groups
        self._null_id = block_pool.null_block.block_id
        self._adapters = Adapters()
        self._matcher = Matcher(vllm_config, options, self._adapters, self.counters)
        self._saves = SavesInFlight(block_pool, vllm_config.parallel_config.tensor_parallel_size)
        self._tainted = TaintedBlocks(block_pool)
        self._prefills = Prefills(time.monotonic)
        self._tracked: dict[str, _Tracked] = {}
        self._next = Step()
        self._weights = ""
        self._wait_left_s = _STEP_WAIT_S

    @property
    def has_saves(self) -> bool:
        return len(self._saves) > 0

    @property
    def has_work(self) -> bool:
        return self.has_saves or self._next.weights is not None

    def adopt(self, found: Collection[str | None]) -> None:
        """Takes the version that the ranks found, if they all found the same one."""
        (first, *others) = set(found)
        if first and not others:
            self._weights = first
        else:
            self.move_to_new_version()

    def move_to_new_version(self) -> None:
        """This engine alone starts cold. What it and other replicas have saved stays."""
        self._weights = self._next.weights = fresh_version()
        self._saves.cancel_unsent()
        for tracked in self._tracked.values():
            tracked.answer = None
            tracked.saved_blocks = 0
            # A request that goes on through the change has KV of both versions.
            tracked.may_save &= not tracked.request.num_computed_tokens
        logger.info("kvcluster: this engine's weights are now version %s", self._weights)

    def arrive(self, request: Any) -> None:
        tracked = self._track(request)
        if self._loads_on and not request.skip_reading_prefix_cache:
            self._ask(tracked)

    def match(self, request: Any, num_local: int) -> tuple[int | None, bool]:
        """Tokens to load past the engine's own, or None to be asked again; and whether async."""
        tracked = self._track(request)
        tracked.promised = None
        could_gain = (request.num_tokens - 1) // self._block_size * self._block_size > num_local
        if (
            not (self._loads_on and tracked.may_load and could_gain)
            or request.skip_reading_prefix_cache
        ):
            return 0, False
        num_tokens = self._await_answer(tracked)
        if num_tokens is None:
            return None, False
        if num_tokens <= num_local or (keyed := self._keyed(request, num_tokens + 1)) is None:
            return 0, False
        tracked.promised = num_local, num_tokens, keyed
        return num_tokens - num_local, self._is_async

    def allocated(
        self, request: Any, block_ids: Sequence[Sequence[int]], num_external: int
    ) -> None:
        tracked = self._track(request)
        promised, tracked.promised, tracked.answer = tracked.promised, None, None
        if not tracked.is_counted:
            tracked.is_counted = True
            self._next.counts.update(requests=1, prompt_tokens=request.num_prompt_tokens)
            self._next.counts[tracked.otherwise] += not num_external
        if not num_external or promised is None:
            return
        start, stop, keyed = promised
        ids = [self._named(each[: stop // self._block_size]) for each in block_ids]
        self._next.loads.append(
            Load(
                request_id=request.request_id, request=keyed, start=start, stop=stop, block_ids=ids
            )
        )
        tracked.has_run = False
        tracked.saved_blocks = max(tracked.saved_blocks, stop // self._block_size)
        self.counters.add("loaded_tokens", num_external)

    def step(self, output: Any) -> Step:
        blocks, scheduled = output.kv_connector_block_state, []
        for request_id, num_scheduled in output.num_scheduled_tokens.items():
            if (tracked := self._tracked.get(request_id)) is None:
                continue
            tracked.has_run, request = True, tracked.request
            scheduled.append((request, num_scheduled))
            states = blocks.boundary_state_offloads.get(request_id, ())
            # Decoding is saved once, at the end. A preempted request prefills its output too.
            prefill_end = max(request.num_prompt_tokens, request.num_tokens - 1)
            if states or request.num_computed_tokens < prefill_end:
                computed = min(request.num_computed_tokens + num_scheduled, request.num_tokens)
                self._save(tracked, computed, blocks.get_block_ids(request_id), states)
        self._prefills.note_step(scheduled)
        self._next.adapters = self._adapters.take_changed()
        if self._next.loads and not self._is_async:
            self._tainted.note_step(
                {name: list(blocks.get_block_ids(name)[0]) for name in output.num_scheduled_tokens}
            )
        step, self._next, self._wait_left_s = self._next, Step(), _STEP_WAIT_S
        step.saves, step.prefills = self._saves.take_unsent(), self._prefills.take_samples()
        step.is_idle = not output.num_scheduled_tokens
        return step

    def hear(self, output: Any) -> None:
        if report := output.kv_connector_worker_meta:
            self._saves.note(report)
        failed_loads = list(output.failed_recving or ())
        if output.invalid_block_ids:
            failed_loads += self._tainted.evict(output.invalid_block_ids)
        for request_id in failed_loads:
            self.counters.add("failed_loads")
            if tracked := self._tracked.get(request_id):
                tracked.may_load = False  # or it could fail for ever
                tracked.saved_blocks = 0

    def finish(self, request: Any, block_ids: Sequence[Sequence[int]]) -> None:
        self._prefills.end(request.request_id)
        tracked = self._tracked.pop(request.request_id, None)
        if tracked and tracked.has_run:
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            self._save(tracked, min(computed, request.num_tokens - 1), block_ids, (), is_last=True)

    def close(self) -> None:
        self._matcher.close()

    def _track(self, request: Any) -> _Tracked:
        if request.request_id not in self._tracked:
            self._tracked[request.request_id] = _Tracked(request)
        return self._tracked[request.request_id]

    def _ask(self, tracked: _Tracked) -> Future[Match]:
        tracked.answer, tracked.asked_at = (
            self._matcher.ask(tracked.request, self._weights),
            time.monotonic(),
        )
        return tracked.answer

    def _await_answer(self, tracked: _Tracked) -> int | None:
        answer, started = tracked.answer, time.monotonic()
        if answer is None or (answer.done() and started > tracked.asked_at + _ANSWER_GOOD_S):
            answer = self._ask(tracked)
        if not answer.done():
            wait([answer], max(self._wait_left_s, 0))
            self._wait_left_s -= time.monotonic() - started
        if answer.done():
            num_tokens, otherwise = answer.result()
            tracked.otherwise = "misses.engine" if num_tokens else otherwise
            return num_tokens
        if started < tracked.asked_at + _LOOKUP_S:
            return None
        answer.cancel()
        tracked.answer, tracked.may_load, tracked.otherwise = None, False, "misses.shard"
        self.counters.add("failed_lookups")
        return 0

    def _keyed(self, request: Any, num_tokens: int) -> Request | None:
        try:
            return to_request(request, self._adapters.digest(request.lora_request), num_tokens)
        except Exception:  # the lookup has counted it
            return None

    def _save(
        self,
        tracked: _Tracked,
        num_computed: int,
        block_ids: Sequence[Sequence[int]],
        states: Sequence[tuple[int, int, int]],
        is_last: bool = False,
    ) -> None:
        size, request = self._block_size, tracked.request
        num_blocks = num_computed // size
        if not (self._saves_on and tracked.may_save) or num_blocks <= tracked.saved_blocks:
            return
        if self._saves.is_full:
            self.counters.add("dropped_saves")
            self._next.counts["failed_saves.dropped"] += 1
            return
        if (keyed := self._keyed(request, num_blocks * size)) is None:
            return
        # A state group's block table is not by position: only the blocks offered are boundaries.
        ids: list[list[int | None]] = [
            [None] * num_blocks if group.kind == "state" else self._named(each[:num_blocks])
            for group, each in zip(self._groups, block_ids, strict=True)
        ]
        ends = {
            request.num_prompt_tokens - 1,
            request.num_prompt_tokens,
            request.shared_prefix_boundary,
            num_computed * is_last,
        }
        for group, block_id, num_tokens in states:
            if num_tokens % size == 0 and 0 < num_tokens <= num_blocks * size:
                ids[group][num_tokens // size - 1] = block_id
                ends.add(num_tokens)
        boundaries = sorted({end // size for end in ends} & set(range(1, num_blocks + 1)))
        age_s = time.monotonic() - tracked.began_at
        self._saves.add(
            partial(Save, request=keyed, block_ids=ids, boundaries=boundaries, age_s=age_s)
        )
        tracked.saved_blocks = num_blocks
        self.counters.add("saves")

    def _named(self, block_ids: Sequence[int]) -> list[int | None]:
        return [None if each == self._null_id else each for each in block_ids]
