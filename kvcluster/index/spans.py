"""The blocks that a probe asks about, and the form of its answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from kvcluster.index.listing import Holders
from kvcluster.keys.hasher import BlockHashes
from kvcluster.keys.runs import PLACE_BYTES, RUN_BLOCKS, RUN_ID_BYTES, anchor_of


class HolderRun(NamedTuple):
    """Neighbouring blocks with the same holders."""

    blocks: range
    entries: Holders


@dataclass(frozen=True)
class Span:
    """Neighbouring blocks of one chain."""

    parts: list[tuple[bytes, range]]
    """Each run's id, with the blocks that lie in it."""
    hashes_at: Callable[[list[int]], list[bytes]]
    samples: Mapping[int, bytes]
    """Some blocks' hashes. A run that ends with one and seems whole is not checked further."""

    @classmethod
    def of(cls, hashes: Sequence[bytes], blocks: range) -> "Span":
        """`hashes` are the chain's, from its first block on."""
        parts = [(hashes[anchor_of(each.start)][:RUN_ID_BYTES], each) for each in _by_run(blocks)]
        return cls(parts, lambda wanted: [hashes[block] for block in wanted], {})

    @classmethod
    def sampling(cls, hashes: BlockHashes, num_blocks: int) -> "Span":
        """The first blocks, of which it hashes only one a run unless more are needed."""
        runs = _by_run(range(num_blocks))
        sampled = [0, *(each[-1] for each in runs)] if runs else []
        digests = hashes.at(sampled, is_resumable=True)
        parts = [(anchor[:RUN_ID_BYTES], each) for anchor, each in zip(digests, runs, strict=False)]
        return cls(parts, hashes.at, dict(zip(sampled, digests, strict=True)))

    @classmethod
    def each_of(cls, block_ids: Sequence[bytes]) -> Iterator["Span"]:
        """Cuts ids of any chains, in order, wherever one does not follow the last in its run."""
        places = [int.from_bytes(each[:PLACE_BYTES]) for each in block_ids]
        cuts = [at for at, place in enumerate(places) if not at or place != places[at - 1] + 1]
        for start, stop in pairwise((*cuts, len(places))):
            yield cls._within_a_run(block_ids[start:stop])

    @classmethod
    def _within_a_run(cls, ids: Sequence[bytes]) -> "Span":
        first = ids[0][RUN_ID_BYTES]
        parts = [(ids[0][:RUN_ID_BYTES], range(first, first + len(ids)))]
        return cls(parts, lambda wanted: [ids[at - first][PLACE_BYTES:] for at in wanted], {})


def by_block(runs: Sequence[HolderRun]) -> list[Holders]:
    return [entries for blocks, entries in runs for _ in blocks]


@lru_cache(maxsize=256)
def _by_run(blocks: range) -> list[range]:
    cuts = range(blocks.start - blocks.start % RUN_BLOCKS + RUN_BLOCKS, blocks.stop, RUN_BLOCKS)
    return [range(*ends) for ends in pairwise((blocks.start, *cuts, blocks.stop))] if blocks else []
