"""Which of an engine's blocks a save stores."""

from collections.abc import Collection, Sequence

from kvcluster.copy.paged import Blocks
from kvcluster.pool.parts import Part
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
            (block, row)
            for row, (part, blocks) in enumerate(zip(parts, self._chosen, strict=True))
            for block in blocks
            if block % part.replica[1] == part.replica[0]
        )
        """This rank's to store, as (block, part). Other ranks store the rest of shared slices."""

    def resumable_blocks(self, num_stored: int) -> int:
        """The longest hit that this rank has done its share of, with so many `pages` stored."""
        rows = [[False] * self._num_blocks for _ in self._parts]
        for row, blocks in zip(rows, self._chosen, strict=True):
            for block in blocks:
                row[block] = True
        for block, part in self.pages[num_stored:]:
            rows[part][block] = False
        return longest_hit(rows, [part.tail for part in self._parts], self._num_blocks)


def _choose(
    part: Part, source: Blocks, num_blocks: int, boundaries: Collection[int]
) -> Collection[int]:
    if part.tail is None:
        ids = source.ids[:num_blocks]
        return (
            range(len(ids))
            if isinstance(ids, range)
            else [n for n, each in enumerate(ids) if each is not None]
        )
    tails = (needed(part.tail, boundary) for boundary in boundaries if boundary <= num_blocks)
    return {block for tail in tails if all(map(source.has, tail)) for block in tail}
