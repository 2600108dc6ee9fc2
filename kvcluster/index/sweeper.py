"""Removes the entries of writers that have gone. Readers ignore them, so this only frees memory."""

from kvcluster.index.directory import Directory
from kvcluster.index.entries import WRITER_BYTES
from kvcluster.index.interface import Blocks
from kvcluster.index.members import Members


class Sweeper:
    """Every shard has one, and the first live shard's does the work."""

    def __init__(self, incarnation: bytes, blocks: Blocks, directory: Directory) -> None:
        self._incarnation = incarnation
        self._blocks = blocks
        self._directory = directory
        self._writers: frozenset[bytes] | None = None
        self._is_due = False
        self._cursor = b""

    def step(self, members: Members) -> None:
        """Goes over some more keys, if a writer has gone since the last pass began."""
        if next(iter(members.shards), None) != self._incarnation:
            self._writers = None
            return
        if self._writers is not members.writers:
            self._is_due |= self._writers is None or not self._writers <= members.writers
            self._writers = members.writers
        if not (self._cursor or self._is_due):
            return
        cursor, fields = self._blocks.scan(self._cursor)
        # Read after the scan, so that it has every writer that wrote before and is still live.
        live = self._directory.current().writers
        void = {
            key: [each for each in its_fields if each[:WRITER_BYTES] not in live]
            for key, its_fields in fields.items()
        }
        self._blocks.remove({key: each for key, each in void.items() if each})
        self._is_due, self._cursor = self._is_due and bool(self._cursor), cursor
