"""What one load knows about where its chain's pages are."""

from collections.abc import Sequence, Set
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from kvcluster.index.directory import Directory, Members
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.reader import Reader
from kvcluster.store.hits import longest_hit, needed, shared_prefix
from kvcluster.store.store import Store

Cells = NDArray[np.intp]
"""Pages in chain order. Each is its block times the number of the reader's slices, plus its row."""
_Table = NDArray[np.bool_]
"""By block and row."""


class Survey:
    def __init__(self, reader: Reader, block_hashes: list[bytes], incarnation: bytes) -> None:
        self.reader = reader
        self.shards: dict[bytes, ShardRecord] = {}
        self._incarnation = incarnation
        self._hashes = block_hashes
        self.last_hash = block_hashes[-1] if block_hashes else b""
        self._keys = reader.keys(block_hashes)
        self._rows = {tag: row for row, tag in enumerate(reader.tags)}
        self._limit = len(block_hashes)
        self._may_promote = True
        self._claims: dict[bytes, _Table] = {}
        self._here, self._confirmed = self._new_table(), self._new_table()

    def keys(self, cells: Cells) -> list[bytes]:
        return list(map(self._keys.__getitem__, cells.tolist()))

    def blocks_and_rows(self, cells: Cells) -> tuple[Cells, Cells]:
        return np.divmod(cells, len(self._rows))

    def look_here(self, stores: Sequence[Store]) -> None:
        """A page in the host tier counts as here, while this load can still promote it."""
        self._here, *lower = (
            np.frombuffer(bytearray(store.has(self._keys)), bool).reshape(self._here.shape)
            for store in stores
        )
        rows = slice(0 if self._may_promote else self.reader.num_own, None)
        for host in lower:
            self._here[:, rows] |= host[:, rows]

    def first_here(self, cells: Cells) -> Cells:
        """Up to the first that is not."""
        return cells[np.logical_and.accumulate(self._here.take(cells))]

    def stop_promoting(self) -> None:
        self._may_promote = False

    def end_at(self, cell: int) -> None:
        """No hit may reach this page's block: the pool has no room for it."""
        self._limit = min(self._limit, cell // len(self._rows))

    def ask_index(self, directory: Directory) -> None:
        """Two probes at most, and one small one for a plain miss."""
        tails, limit = self.reader.tails, len(self._hashes)
        gap = shared_prefix(self._here.T.tolist(), tails, limit)
        if gap < limit:
            self._probe(directory, [gap])
            if self.shared_blocks() == gap:
                limit = gap
        if self.hit() < limit:
            self._probe(directory, np.flatnonzero(~self._here[:limit].all(axis=1)).tolist())

    def presume_siblings(self, members: Members) -> None:
        """Without an index: each of the worker's other ranks may have any page of its slices."""
        own = self.reader.rank
        for shard in members.shards.values():
            for rank in shard.ranks:
                if (rank.worker, rank.profile) == (own.worker, own.profile):
                    for tag in rank.slice_tags:
                        self._claim(slice(None), tag, shard)

    def hit(self, among: Set[bytes] | None = None) -> int:
        """In blocks, if every claim is true, or else those of these shards."""
        return longest_hit(self._available(among).T.tolist(), self.reader.tails, self._limit)

    def has_claims(self) -> bool:
        return any(claimed.any() for claimed in self._claims.values())

    def beyond(self, boundary: int, shards: Set[bytes]) -> dict[frozenset[bytes], Cells]:
        """What any rank needs for that hit and none of these shards has, by its claimants."""
        cells = self.cells(boundary)
        groups = {frozenset[bytes](): cells[~self._available(shards).take(cells)]}
        for owner, claimed in self._claims.items():
            groups = {
                key: part
                for owners, some in groups.items()
                for key, part in (
                    (owners | {owner}, some[claimed.take(some)]),
                    (owners, some[~claimed.take(some)]),
                )
                if len(part)
            }
        return groups

    def keep_to(self, shards: Set[bytes]) -> None:
        self._claims = {owner: self._claims[owner] for owner in self._claims if owner in shards}

    def shared_blocks(self) -> int:
        tails, rows = self.reader.tails, self._available().T.tolist()
        return shared_prefix(rows, tails, len(self._hashes)) if None in tails else 0

    def cells(self, boundary: int, *, own: bool | None = None) -> Cells:
        """What this rank, or else the others, need for a hit of that length. By default, all."""
        table = self._new_table()
        for row, tail in enumerate(self.reader.tails):
            if own in (None, row < self.reader.num_own):
                table[needed(tail, boundary).start : boundary, row] = True
        return np.flatnonzero(table)

    def unsettled(self, cells: Cells) -> dict[bytes, Cells]:
        """For the first of these that is neither here nor confirmed: its claimants, and all
        such cells that each of them claims."""
        cells = cells[~(self._here | self._confirmed).take(cells)]
        return {
            owner: cells[claimed.take(cells)]
            for owner, claimed in self._claims.items()
            if claimed.take(cells[:1]).any()
        }

    def confirm(self, cells: Cells, has: Sequence[bool]) -> None:
        """`has` is an owner's answer, which is empty if it gave none."""
        self._confirmed.put(cells[np.flatnonzero(has[: len(cells)])], True)

    def strike(self, owner: bytes, cells: Cells | None = None) -> None:
        """The owner is not asked again for these cells, or for any."""
        if cells is None:
            del self._claims[owner]
        else:
            self._claims[owner].put(cells, False)

    def stop_asking(self, *, own_only: bool) -> None:
        for claimed in self._claims.values():
            claimed[:, : self.reader.num_own if own_only else None] = False

    def _new_table(self) -> _Table:
        return np.zeros((len(self._hashes), len(self._rows)), bool)

    def _available(self, among: Set[bytes] | None = None) -> _Table:
        available = self._here | self._confirmed
        for owner, claimed in self._claims.items():
            if among is None or owner in among:
                available |= claimed
        return available

    def _probe(self, directory: Directory, blocks: list[int]) -> None:
        members, listed = directory.probe([self._hashes[block] for block in blocks])
        stop = 0
        for entries, run in groupby(listed):  # neighbouring blocks mostly have the same holders
            start, stop = stop, stop + len(list(run))
            for entry in entries:
                if entry.slice_tag in self._rows:
                    shard = members.shards[entry.incarnation]
                    self._claim(blocks[start:stop], entry.slice_tag, shard)

    def _claim(self, blocks: list[int] | slice, tag: bytes, shard: ShardRecord) -> None:
        if shard.incarnation != self._incarnation:
            self.shards[shard.incarnation] = shard
            if shard.incarnation not in self._claims:
                self._claims[shard.incarnation] = self._new_table()
            self._claims[shard.incarnation][blocks, self._rows[tag]] = True
