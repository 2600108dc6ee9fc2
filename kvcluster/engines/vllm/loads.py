"""Decides, in the scheduler, what each request loads."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from kvcluster.engines.vllm.groups import CacheGroup
from kvcluster.engines.vllm.matching import Match, Matcher
from kvcluster.engines.vllm.messages import Load
from kvcluster.engines.vllm.releases.engine import skips_loads
from kvcluster.engines.vllm.requests import Adapters
from kvcluster.engines.vllm.tracked import Tracked
from kvcluster.engines.vllm.versions import WeightsVersion
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.engine import Confirmed

_STEP_WAIT_S = 0.005  # about a lookup's time; skipping a request instead costs it a whole step
_LOOKUP_S = 2.0
_ANSWER_GOOD_S = 5.0


class LoadPlanner:
    def __init__(
        self,
        matcher: Matcher,
        version: WeightsVersion,
        adapters: Adapters,
        counters: Counters,
        groups: Sequence[CacheGroup],
        block_size: int,
        lookahead: int,
        null_id: int,
    ) -> None:
        self._matcher = matcher
        self._version = version
        self._adapters = adapters
        self._counters = counters
        self._groups = groups
        self._block_size = block_size
        self._reserved = max(lookahead, 1)  # tokens that must follow a hit
        self._null_id = null_id
        self._unsent: list[Load] = []
        self._wait_left_s = _STEP_WAIT_S

    def could_load(self, request: Any, num_local: int = 0) -> bool:
        longest = (request.num_tokens - self._reserved) // self._block_size * self._block_size
        return longest > num_local and not skips_loads(request)

    def look_up(self, tracked: Tracked) -> None:
        """Starts a lookup in the background, so that its answer is there when vLLM asks."""
        if (weights := self._version.current) and self.could_load(tracked.request):
            self._ask(tracked, weights)

    def offer(self, tracked: Tracked, num_local: int) -> int | None:
        """Returns the tokens to load past the engine's own, or None to be asked again."""
        tracked.promised = None
        if not (tracked.may_load and self.could_load(tracked.request, num_local)):
            return 0
        if (hit := self._await_answer(tracked)) is None:
            return None
        if hit.tokens <= num_local:
            return 0
        keyed = tracked.keyed(self._adapters, hit.tokens + self._reserved)
        if keyed is None:
            return 0
        tracked.hit, tracked.promised = hit, (num_local, keyed)
        return hit.tokens - num_local

    def accept(self, tracked: Tracked, tables: Sequence[Sequence[int]], num_tokens: int) -> None:
        """vLLM has given the request blocks, and takes so many tokens of the offer."""
        promised, tracked.promised, tracked.answer = tracked.promised, None, None
        if not num_tokens or promised is None:
            return
        start, keyed = promised
        num_blocks = (start + num_tokens) // self._block_size
        ids = [
            group.page_ids(tables[group.number], num_blocks, self._null_id)
            for group in self._groups
        ]
        self._unsent.append(
            Load(
                request_id=tracked.request.request_id,
                request=keyed,
                start=start,
                stop=start + num_tokens,
                block_ids=ids,
            )
        )
        tracked.is_loaded_by_us, tracked.saved_blocks = True, max(tracked.saved_blocks, num_blocks)
        self._counters.add("loaded_tokens", num_tokens)

    def take_step(self) -> list[Load]:
        loads, self._unsent, self._wait_left_s = self._unsent, [], _STEP_WAIT_S
        return loads

    def close(self) -> None:
        self._matcher.close()

    def _ask(self, tracked: Tracked, weights: str) -> Future[Match]:
        tracked.answer = self._matcher.ask(tracked.request, weights)
        tracked.asked_at = time.monotonic()
        return tracked.answer

    def _await_answer(self, tracked: Tracked) -> Confirmed | None:
        answer, started = tracked.answer, time.monotonic()
        if (weights := self._version.current) is None:
            tracked.answer = None
            return None if self._version.is_worth_waiting_for else self._give_up(tracked)
        if answer is None or (answer.done() and started > tracked.asked_at + _ANSWER_GOOD_S):
            answer = self._ask(tracked, weights)
        if not answer.done():
            wait([answer], max(self._wait_left_s, 0))
            self._wait_left_s -= time.monotonic() - started
        if answer.done():
            hit, miss_counter = answer.result()
            tracked.miss_counter = "misses.engine" if hit.tokens else miss_counter
            return hit
        if started < tracked.asked_at + _LOOKUP_S:
            return None
        answer.cancel()
        return self._give_up(tracked)

    def _give_up(self, tracked: Tracked) -> Confirmed:
        tracked.answer, tracked.may_load, tracked.miss_counter = None, False, "misses.shard"
        self._counters.add("failed_lookups")
        return Confirmed()
