"""An attached rank as its shard sees it: its rank hashers, and what its hits need."""

from kvcluster.index.records import RankRecord
from kvcluster.keys.ranks import RankHasher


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

    def keys(self, block_hashes: list[bytes]) -> list[list[bytes]]:
        return [hasher.keys(block_hashes) for hasher in self._hashers]

    def own_keys(self, block_hashes: list[bytes]) -> list[list[bytes]]:
        return [hasher.keys(block_hashes) for hasher in self._hashers[: self.num_own]]

    def keeps(self, row: int, block: int) -> bool:
        """False for a page that another rank with the same bytes stores for both."""
        position, copies = self._replicas[row]
        return block % copies == position
