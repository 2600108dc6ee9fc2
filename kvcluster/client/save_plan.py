"""Which of an engine's blocks a save stores."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from kvcluster.copy.paged import Blocks
from kvcluster.pool.parts import Chunked, Part
from kvcluster.store.hits import longest_hit, needed


class SavePlan:
    def __init__(
        self,
        parts: Sequence[Part],
        sources: Sequence[Blocks] | None,
        num_blocks: int,
        boundaries: Collection[int],
    ) -> None:
        """Windows and states are kept only as far as resuming at `boundaries` needs them.

        Without `sources`, the engine is taken to have every block.
        """
        sources = sources or [Blocks([], range(num_blocks))] * len(parts)
        self._parts = parts
        self._num_blocks = num_blocks
        self._chosen = [
            _choose(part, source, num_blocks, boundaries)
            for part, source in zip(parts, sources, strict=True)
        ]
        self.pages = sorted(
            block * len(parts) + number
            for number, (part, blocks) in enumerate(zip(parts, self._chosen, strict=True))
            for block in _own_share(part, blocks)
        )
        """This rank's to store, each as its block times the number of parts, plus its part's
        number. Other ranks store the rest of shared slices."""

    def stops(self) -> list[int] | None:
        """Returns the numbers of first `pages` that make a loadable prefix. None means all."""
        tails = [part.tail for part in self._parts]
        if tails == [None]:
            return None
        is_resumable = np.ones(self._num_blocks, bool)  # at the end of each block
        for present, tail in zip(self._table(len(self.pages)), tails, strict=True):
            gaps = np.cumsum([0, *np.logical_not(present)])
            ends = np.arange(1, len(gaps))
            if isinstance(tail, Chunked):
                first = ends - ends % tail.blocks
            else:
                first = np.maximum(ends - (tail or len(gaps)), 0)
            is_resumable &= gaps[1:] == gaps[first]
        ends = (np.flatnonzero(is_resumable) + 1) * len(self._parts)
        return list(np.searchsorted(self.pages, ends).tolist())

    def num_blocks_in(self, pages: Iterable[int]) -> int:
        return len({page // len(self._parts) for page in pages})

    def resumable_blocks(self, num_stored: int) -> int:
        """Returns the longest hit that this rank has done its share of, with so many `pages`."""
        tails = [part.tail for part in self._parts]
        return longest_hit(self._table(num_stored), tails, self._num_blocks)

    def _table(self, num_stored: int) -> list[list[bool]]:
        """Says, by part and block, what is stored once the other ranks have done their shares."""
        table = [[False] * self._num_blocks for _ in self._parts]
        for present, blocks in zip(table, self._chosen, strict=True):
            for block in blocks:
                present[block] = True
        for page in self.pages[num_stored:]:
            block, number = divmod(page, len(self._parts))
            table[number][block] = False
        return table


def _own_share(part: Part, blocks: Collection[int]) -> Collection[int]:
    position, copies = part.replica
    return blocks if copies == 1 else [block for block in blocks if block % copies == position]


def _choose(
    part: Part, source: Blocks, num_blocks: int, boundaries: Collection[int]
) -> Collection[int]:
    if part.tail is None:
        if source.earlier:
            return list(filter(source.has, range(num_blocks)))
        ids = source.ids[:num_blocks]
        return (
            range(len(ids))
            if isinstance(ids, range)
            else [n for n, each in enumerate(ids) if each is not None]
        )
    tails = (needed(part.tail, boundary) for boundary in boundaries if boundary <= num_blocks)
    return {block for tail in tails if all(map(source.has, tail)) for block in tail}
