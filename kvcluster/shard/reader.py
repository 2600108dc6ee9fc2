"""An attached rank as its shard sees it: its rank hashers, and what its hits need."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvcluster.keys.ranks import RankHasher
from kvcluster.keys.runs import block_ids
from kvcluster.protocol.engine import Chain
from kvcluster.protocol.records import RankRecord
from kvcluster.store.profiles import Profile
from kvcluster.store.records import Origin


class Reader:
    """It numbers the engine's slices: this rank's own first, then those of other ranks."""

    def __init__(
        self,
        rank: RankRecord,
        replicas: tuple[tuple[int, int], ...] | None,
        source: Profile | None = None,
    ) -> None:
        """With no `replicas`, it keeps every page. With a `source`, it reads that engine's slices,
        and its own are those that make up the rank's."""
        self.rank = rank
        self.source = source
        self.profile = source or rank.profile
        tails, own = dict(self.profile.slices), self.own_tags_of(rank)
        self.tags = [*own, *(tag for tag in tails if tag not in own)]
        self.tails = [tails[tag] for tag in self.tags]
        self.page_bytes = list(map(self.profile.page_bytes.__getitem__, self.tags))
        self.num_own = len(own)
        self._hashers = [RankHasher(tag) for tag in self.tags]
        self._replicas = replicas

    def reading(self, source: Profile) -> "Reader":
        return Reader(self.rank, self._replicas, source)

    def own_tags_of(self, rank: RankRecord) -> Sequence[bytes]:
        """Returns the slices that this or another rank of the engine loads."""
        if self.source is None:
            return rank.slice_tags
        return [each.tag for each in self.source.sources_of(rank.profile, rank.slice_tags)]

    def origin_of(self, chain: Chain) -> Origin:
        return replace(chain.origin, profile=self.profile)

    def bytes_of(self, keys: Sequence[bytes]) -> int:
        return sum(self.profile.sizes_of(keys))

    def keys(self, block_hashes: list[bytes], *, own_only: bool = False) -> list[bytes]:
        """Returns the storage keys block by block, each with all its slices."""
        hashers = self._hashers[: self.num_own] if own_only else self._hashers
        ids = block_ids(block_hashes)
        keys = [b""] * (len(ids) * len(hashers))
        for number, hasher in enumerate(hashers):
            keys[number :: len(hashers)] = hasher.keys(ids)
        return keys

    def keeps(self, blocks: NDArray[np.intp], slices: NDArray[np.intp]) -> NDArray[np.bool_]:
        """False for each page that another rank with the same bytes stores for both, and for
        another slicing's pages, since the engine will save its own."""
        if self._replicas is None or self.source:
            return np.full(len(blocks), self._replicas is None)
        positions, copies = np.array(self._replicas)[slices].T
        kept: NDArray[np.bool_] = blocks % copies == positions
        return kept
