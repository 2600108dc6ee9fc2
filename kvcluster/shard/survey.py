"""What one load knows about where its chain's pages are."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from kvcluster.index.directory import Directory, Members
from kvcluster.index.records import ShardRecord
from kvcluster.shard.reader import Reader
from kvcluster.store.hits import longest_hit, needed, shared_prefix
from kvcluster.store.store import Store

Cell = tuple[int, int]
"""A page, as its block and its row among the reader's slices."""


class Survey:
    def __init__(self, reader: Reader, block_hashes: list[bytes], incarnation: bytes) -> None:
        self.reader = reader
        self.shards: dict[bytes, ShardRecord] = {}
        self._incarnation = incarnation
        self._hashes = block_hashes
        self.last_hash = block_hashes[-1] if block_hashes else b""
        self._keys = reader.keys(block_hashes)
        self._here: list[list[bool]] = []
        self._limit = len(block_hashes)
        self._may_promote = True
        self._claims: dict[Cell, set[bytes]] = {}
        self._confirmed: set[Cell] = set()

    def keys(self, cells: Iterable[Cell]) -> list[bytes]:
        return [self._keys[row][block] for block, row in cells]

    def look_here(self, stores: Sequence[Store]) -> None:
        """A page in the host tier counts as here, while this load can still promote it."""
        pool, *lower = stores
        self._here = [pool.has(row) for row in self._keys]
        for host in lower:
            for row in range(0 if self._may_promote else self.reader.num_own, len(self._keys)):
                both = zip(self._here[row], host.has(self._keys[row]), strict=True)
                self._here[row] = list(map(any, both))

    def is_here(self, cell: Cell) -> bool:
        return self._here[cell[1]][cell[0]]

    def stop_promoting(self) -> None:
        self._may_promote = False

    def end_at(self, block: int) -> None:
        """No hit may reach this block: the pool has no room for it."""
        self._limit = min(self._limit, block)

    def ask_index(self, directory: Directory) -> None:
        """Two probes at most, and one small one for a plain miss."""
        tails, limit = self.reader.tails, len(self._hashes)
        gap = shared_prefix(self._here, tails, limit)
        if gap < limit:
            self._probe(directory, [gap])
            if self.shared_blocks() == gap:
                limit = gap
        if self.hit() < limit:
            columns = zip(*self._here, strict=True)
            self._probe(
                directory,
                [b for b, here in zip(range(limit), columns, strict=False) if not all(here)],
            )

    def presume_siblings(self, members: Members) -> None:
        """Without an index: each of the worker's other ranks may have any page of its slices."""
        rows = {tag: row for row, tag in enumerate(self.reader.tags)}
        for shard in members.shards.values():
            for rank in shard.ranks:
                if (rank.worker, rank.profile) == (
                    self.reader.rank.worker,
                    self.reader.rank.profile,
                ):
                    for tag in rank.slice_tags:
                        for block in range(len(self._hashes)):
                            self._claim((block, rows[tag]), shard)

    def hit(self, among: Set[bytes] | None = None) -> int:
        """In blocks, if every claim is true, or else those of these shards."""
        return longest_hit(self._available(among), self.reader.tails, self._limit)

    def has_claims(self) -> bool:
        return any(self._claims.values())

    def beyond(self, boundary: int, shards: Set[bytes]) -> dict[Cell, frozenset[bytes]]:
        """What any rank needs for that hit and none of these shards has, with its claimants."""
        cells = sorted(self.cells(boundary, own=True) + self.cells(boundary, own=False))
        return {
            cell: frozenset(self._claims[cell])
            for cell in cells
            if not self.is_here(cell) and shards.isdisjoint(self._claims[cell])
        }

    def keep_to(self, shards: Set[bytes]) -> None:
        for owners in self._claims.values():
            owners.intersection_update(shards)

    def shared_blocks(self) -> int:
        tails = self.reader.tails
        return shared_prefix(self._available(), tails, len(self._hashes)) if None in tails else 0

    def cells(self, boundary: int, *, own: bool) -> list[Cell]:
        """What this rank, or else the others, need for a hit of that length. First block first."""
        rows = range(self.reader.num_own) if own else range(self.reader.num_own, len(self._keys))
        return sorted(
            (block, row) for row in rows for block in needed(self.reader.tails[row], boundary)
        )

    def unsettled(self, cells: list[Cell]) -> dict[bytes, list[Cell]]:
        """For the first of these that is neither here nor confirmed: its claimants, and all
        such cells that each of them claims."""
        by_owner: defaultdict[bytes, list[Cell]] = defaultdict(list)
        open_cells = [c for c in cells if not self._here[c[1]][c[0]] and c not in self._confirmed]
        for cell in open_cells:
            for owner in self._claims[cell] & self._claims[open_cells[0]]:
                by_owner[owner].append(cell)
        return by_owner

    def confirm(self, cells: Iterable[Cell]) -> None:
        self._confirmed.update(cells)

    def strike(self, owner: bytes, cells: Iterable[Cell] | None = None) -> None:
        """The owner is not asked again for these cells, or for any."""
        for cell in self._claims if cells is None else cells:
            self._claims[cell].discard(owner)

    def stop_asking(self, *, own_only: bool) -> None:
        self._claims = {
            c: owners
            for c, owners in self._claims.items()
            if own_only and c[1] >= self.reader.num_own
        }

    def _available(self, among: Set[bytes] | None = None) -> list[list[bool]]:
        rows = [row.copy() for row in self._here]
        claimed = (
            cell
            for cell, owners in self._claims.items()
            if owners and (among is None or not among.isdisjoint(owners))
        )
        for block, row in (*claimed, *self._confirmed):
            rows[row][block] = True
        return rows

    def _probe(self, directory: Directory, blocks: list[int]) -> None:
        members, listed = directory.probe([self._hashes[block] for block in blocks])
        rows = {tag: row for row, tag in enumerate(self.reader.tags)}
        for block, entries in zip(blocks, listed, strict=True):
            for entry in entries:
                if entry.slice_tag in rows:
                    self._claim((block, rows[entry.slice_tag]), members.shards[entry.incarnation])

    def _claim(self, cell: Cell, shard: ShardRecord) -> None:
        if shard.incarnation != self._incarnation:
            self.shards[shard.incarnation] = shard
            self._claims.setdefault(cell, set()).add(shard.incarnation)
