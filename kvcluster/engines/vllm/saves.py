"""Decides, in the scheduler, what each request saves, and keeps those blocks from reuse."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvcluster.engines.vllm.groups import CacheGroup
from kvcluster.engines.vllm.messages import Save
from kvcluster.engines.vllm.receipts import Receipts
from kvcluster.engines.vllm.requests import Adapters
from kvcluster.engines.vllm.tracked import Tracked
from kvcluster.metrics.counters import Counters

_MAX_IN_FLIGHT = 256

StateOffer = tuple[int, int, int]
"""vLLM's group, the block in which it keeps a state, and the tokens that the state follows."""


@dataclass(frozen=True)
class _Unsent:
    save: Save
    tracked: Tracked
    step: int
    """The step that computes the last of its blocks, or a later one."""


class SavePlanner:
    """A save takes its own reference to each block, so it outlives its request's end, abort
    or preemption, and a window sliding past."""

    def __init__(
        self,
        block_pool: Any,
        receipts: Receipts,
        adapters: Adapters,
        counters: Counters,
        groups: Sequence[CacheGroup],
        block_size: int,
        lookahead: int,
    ) -> None:
        self._num_dropped = 0
        self._pool = block_pool
        self._receipts = receipts
        self._adapters = adapters
        self._counters = counters
        self._groups = groups
        self._block_size = block_size
        self._lookahead = lookahead
        self._blocks: dict[int, list[Any]] = {}
        self._unsent: list[_Unsent] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def plan(
        self,
        tracked: Tracked,
        num_computed: int,
        tables: Sequence[Sequence[int]],
        states: Sequence[StateOffer],
        step: int,
        *,
        is_last: bool = False,
    ) -> None:
        """`num_computed` is how many of the request's tokens will have KV after that step."""
        size, request, lookahead = self._block_size, tracked.request, self._lookahead
        # A draft that looks n tokens ahead writes the KV of its last n - 1 tokens again later.
        final = min(num_computed - max(lookahead - 1, 0), request.num_tokens - lookahead)
        num_blocks = final // size
        states = [each for each in states if 0 < each[2] <= final and each[2] % size == 0]
        if not tracked.may_save or (num_blocks <= tracked.saved_blocks and not states):
            return
        if len(self) >= _MAX_IN_FLIGHT:
            self._counters.add("dropped_saves")
            self._num_dropped += 1
            return
        if (keyed := tracked.keyed(self._adapters, num_blocks * size + lookahead)) is None:
            return
        ends = {
            request.num_prompt_tokens - max(lookahead, 1),
            request.num_prompt_tokens - lookahead,
            request.shared_prefix_boundary,
            final * is_last,
            *(num_tokens for _, _, num_tokens in states),
        }
        ids = [self._page_ids(group, tables, states, num_blocks) for group in self._groups]
        save = Save(
            receipt=self._hold(ids),
            request=keyed,
            block_ids=ids,
            boundaries=sorted({end // size for end in ends if 0 < end // size <= num_blocks}),
            age_s=0,
        )
        self._unsent.append(_Unsent(save, tracked, step))
        tracked.saved_blocks = num_blocks
        self._counters.add("saves")

    def take(self, before_step: float) -> list[Save]:
        """Returns the unsent saves of the blocks that earlier steps computed."""
        ready = [each for each in self._unsent if each.step < before_step]
        self._unsent, now = self._unsent[len(ready) :], time.monotonic()
        return [replace(each.save, age_s=now - each.tracked.began_at) for each in ready]

    def take_num_dropped(self) -> int:
        dropped, self._num_dropped = self._num_dropped, 0
        return dropped

    def cancel_unsent(self, from_step: float = 0) -> None:
        while self._unsent and self._unsent[-1].step >= from_step:
            unsent = self._unsent.pop()
            unsent.tracked.saved_blocks = 0
            self._receipts.cancel(unsent.save.receipt)
            self._free(unsent.save.receipt)

    def _page_ids(
        self,
        group: CacheGroup,
        tables: Sequence[Sequence[int]],
        states: Sequence[StateOffer],
        num_blocks: int,
    ) -> list[int | None]:
        if group.kind != "state":
            return group.page_ids(tables[group.number], num_blocks, self._pool.null_block.block_id)
        # A state group's block table is not by position: only the blocks offered are boundaries.
        ids: list[int | None] = [None] * num_blocks
        for number, block_id, num_tokens in states:
            if number == group.number:
                ids[num_tokens // self._block_size - 1] = block_id
        return ids

    def _hold(self, ids: list[list[int | None]]) -> int:
        in_order = itertools.chain.from_iterable(itertools.zip_longest(*ids))
        blocks = [self._pool.blocks[each] for each in in_order if each is not None]
        self._pool.touch(blocks)
        receipt: int = self._receipts.expect(lambda: self._free(receipt))
        self._blocks[receipt] = blocks
        return receipt

    def _free(self, receipt: int) -> None:
        self._pool.free_blocks(reversed(self._blocks.pop(receipt)))  # tails are evicted first
