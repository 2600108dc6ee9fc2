"""An attached rank as its shard sees it: its rank hashers, and what its hits need."""

import numpy as np
from numpy.typing import NDArray

from kvcluster.keys.ranks import RankHasher
from kvcluster.protocol.records import RankRecord


class Reader:
    """Its rows are the engine's slices: this rank's own first, then those of other ranks."""

    def __init__(self, rank: RankRecord, replicas: tuple[tuple[int, int], ...]) -> None:
        self.rank = rank
        tails, own = dict(self.rank.profile.slices), self.rank.slice_tags
        self.tags = [*own, *(tag for tag in tails if tag not in own)]
        self.tails = [tails[tag] for tag in self.tags]
        self.num_own = len(own)
        self._hashers = [RankHasher(tag) for tag in self.tags]
        self._replicas = replicas

    def keys(self, block_hashes: list[bytes]) -> list[bytes]:
        """Block by block, each with all its rows."""
        keys = [b""] * (len(block_hashes) * len(self._hashers))
        for row, hasher in enumerate(self._hashers):
            keys[row :: len(self._hashers)] = hasher.keys(block_hashes)
        return keys

    def own_keys(self, block_hashes: list[bytes]) -> list[list[bytes]]:
        return [hasher.keys(block_hashes) for hasher in self._hashers[: self.num_own]]

    def keeps(self, blocks: NDArray[np.intp], rows: NDArray[np.intp]) -> NDArray[np.bool_]:
        """False for each page that another rank with the same bytes stores for both."""
        positions, copies = np.array(self._replicas)[rows].T
        kept: NDArray[np.bool_] = blocks % copies == positions
        return kept
