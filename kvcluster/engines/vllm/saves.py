"""The saves in flight, whose blocks vLLM must not reuse yet."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from kvcluster.engines.vllm.messages import Save, SaveReport

_MAX_IN_FLIGHT = 256


class SavesInFlight:
    """A save takes its own reference to each block, so it outlives its request's end, abort
    or preemption, and a window sliding past."""

    def __init__(self, block_pool: Any, num_ranks: int) -> None:
        self._pool = block_pool
        self._num_ranks = num_ranks
        self._numbers = itertools.count()
        self._blocks: dict[int, list[Any]] = {}
        self._ended: Counter[int] = Counter()
        self._unsent: list[Save] = []

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def is_full(self) -> bool:
        return len(self) >= _MAX_IN_FLIGHT

    def add(self, make: Callable[..., Save]) -> None:
        save = make(number=next(self._numbers))
        columns = itertools.zip_longest(*save.block_ids)
        blocks = [
            self._pool.blocks[each] for column in columns for each in column if each is not None
        ]
        self._pool.touch(blocks)
        self._blocks[save.number] = blocks
        self._unsent.append(save)

    def take_unsent(self) -> list[Save]:
        saves, self._unsent = self._unsent, []
        return saves

    def cancel_unsent(self) -> None:
        for save in self.take_unsent():
            self._free(save.number)

    def note(self, report: SaveReport) -> None:
        self._ended.update(report.ended_saves)
        for number in report.ended_saves:
            if self._ended[number] == self._num_ranks:
                del self._ended[number]
                self._free(number)

    def _free(self, number: int) -> None:
        self._pool.free_blocks(reversed(self._blocks.pop(number)))  # tails are evicted first
