"""The file that lists a slab's records, each appended after its pages were written.

Nothing marks a record as gone. It is void if a later one overlaps it, if the ledger says so, or if
a page fails its checksum. So a lost or damaged entry can only cause a miss, and none is synced.
"""

import contextlib
import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from kvcluster.disk.folder import Folder
from kvcluster.disk.format import decode_journal, encode_entry
from kvcluster.store.disk.records import Record

_NAME, _NEW_NAME = "journal", "journal.new"
_MIN_REWRITE_BYTES = 1 << 20


class Journal:
    """The caller serialises calls. They block, and raise `OSError`."""

    def __init__(self, folder: Folder, slab: bytes) -> None:
        self._folder = folder
        self._slab = slab
        self._rewritten_bytes = self._appended_bytes = 0

    @property
    def is_bloated(self) -> bool:
        """True once it has doubled since it was last rewritten."""
        return self._appended_bytes > max(self._rewritten_bytes, _MIN_REWRITE_BYTES)

    def read(self, within_bytes: int) -> list[tuple[Record, int]]:
        """Returns the records that were not overwritten, newest first, with their positions."""
        with self._open(_NAME, "rb") as file:
            entries = list(decode_journal(self._slab, file.read()))[::-1]
        # The slab is cut into pieces at every record's ends, and each record marks its pieces.
        ends = (min(at, within_bytes) for each, _ in entries for at in (each.offset, each.end))
        cuts, pieces = np.unique(np.fromiter(ends, np.int64), return_inverse=True)
        is_written, kept = bytearray(len(cuts)), []
        for entry, first, stop in zip(entries, pieces[::2], pieces[1::2], strict=True):
            if entry[0].end <= within_bytes and is_written.find(1, first, stop) < 0:
                kept.append(entry)
            is_written[first:stop] = b"\1" * int(stop - first)
        return kept

    def append(self, record: Record, position: int) -> None:
        with self._open(_NAME, "ab") as file:
            self._appended_bytes += file.write(encode_entry(self._slab, record, position))

    def rewrite(self, records: Iterable[Record], position: int) -> None:
        """Replaces it with just these, oldest first. If that fails, the old one stays."""
        self._appended_bytes, folder = 0, self._folder.descriptor
        try:
            with self._open(_NEW_NAME, "wb") as file:
                file.truncate()
                file.writelines(encode_entry(self._slab, each, position) for each in records)
                file.flush()
                os.fsync(file.fileno())
                self._rewritten_bytes = file.tell()
        except OSError:
            with contextlib.suppress(OSError):  # it would hide the first error
                os.unlink(_NEW_NAME, dir_fd=folder)
            raise
        os.replace(_NEW_NAME, _NAME, src_dir_fd=folder, dst_dir_fd=folder)

    def _open(self, name: str, mode: str) -> BinaryIO:
        return open(self._folder.open(name), mode)  # type: ignore[return-value]
