"""An attached rank as its shard sees it: its rank hashers, and what its hits need."""

import numpy as np
from numpy.typing import NDArray

from kvcluster.keys.ranks import RankHasher
from kvcluster.protocol.records import RankRecord


class Reader:
    """It numbers the engine's slices: this rank's own first, then those of other ranks."""

    def __init__(self, rank: RankRecord, replicas: tuple[tuple[int, int], ...]) -> None:
        self.rank = rank
        tails, own = dict(self.rank.profile.slices), self.rank.slice_tags
        self.tags = [*own, *(tag for tag in tails if tag not in own)]
        self.tails = [tails[tag] for tag in self.tags]
        self.num_own = len(own)
        self._hashers = [RankHasher(tag) for tag in self.tags]
        self._replicas = replicas

    def keys(self, block_hashes: list[bytes], *, own_only: bool = False) -> list[bytes]:
        """Returns the storage keys block by block, each with all its slices."""
        hashers = self._hashers[: self.num_own] if own_only else self._hashers
        keys = [b""] * (len(block_hashes) * len(hashers))
        for number, hasher in enumerate(hashers):
            keys[number :: len(hashers)] = hasher.keys(block_hashes)
        return keys

    def keeps(self, blocks: NDArray[np.intp], slices: NDArray[np.intp]) -> NDArray[np.bool_]:
        """False for each page that another rank with the same bytes stores for both."""
        positions, copies = np.array(self._replicas)[slices].T
        kept: NDArray[np.bool_] = blocks % copies == positions
        return kept
