"""The preallocated file that holds a shard's pages.

    | header | its copy | pages ...                                  |
                        offset 0, as records count

Its methods block for as long as the disk does, and raise `OSError`.
"""

import errno
import os
import weakref

from kvcluster.config.sizes import format_size
from kvcluster.disk.folder import Folder
from kvcluster.disk.format import (
    HEADER_BYTES,
    HEADER_COPY_BYTES,
    Header,
    decode_header,
    encode_header,
)
from kvcluster.errors import DiskError
from kvcluster.store.disk.records import ALIGNMENT

SLAB_NAME = "slab"


def capacity_of(disk_size: int) -> int:
    """Returns the bytes that pages can take in a slab of that size."""
    return (disk_size - HEADER_BYTES) // ALIGNMENT * ALIGNMENT


class Slab:
    def __init__(self, folder: Folder, disk_size: int) -> None:
        """Opens or creates it at that size. Raises `DiskError` rather than change one that a later
        release wrote."""
        self._file = self._own(folder.open(SLAB_NAME))
        self.found = decode_header(os.pread(self._file, HEADER_BYTES, 0))
        """None if the file is new, or both copies of its header are damaged."""
        self.found_bytes = capacity_of(min(os.fstat(self._file).st_size, disk_size))
        """No record of an earlier life that ends past this is whole."""
        self._allocate(disk_size)
        try:
            self._pages = self._own(folder.open(SLAB_NAME, os.O_DIRECT))
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that the filesystem has no direct I/O
                raise
            self._pages = self._file

    @property
    def is_deleted(self) -> bool:
        return not os.fstat(self._file).st_nlink

    def write_header(self, header: Header) -> None:
        """Returns once both copies are durable. One is whole at every moment."""
        frame = memoryview(encode_header(header))
        for offset in (0, HEADER_COPY_BYTES):
            _write_all(self._file, frame, offset)
            os.fdatasync(self._file)

    def write(self, offset: int, pages: memoryview) -> None:
        """The offset, the length and the address are multiples of `ALIGNMENT`, as for `read`."""
        _write_all(self._pages, pages, HEADER_BYTES + offset)

    def read(self, offset: int, into: memoryview) -> None:
        """Past the end of a truncated file it leaves `into` as it was, which checksums show."""
        while into and (count := os.preadv(self._pages, [into], HEADER_BYTES + offset)):
            into, offset = into[count:] if count % ALIGNMENT == 0 else into[:0], offset + count

    def empty(self) -> None:
        """Gives the room of a deleted file back while it is still open."""
        os.ftruncate(self._file, 0)

    def _own(self, descriptor: int) -> int:
        # Not before the last thread has let go, or a late write could reach another file.
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _allocate(self, disk_size: int) -> None:
        found, filesystem = os.fstat(self._file), os.fstatvfs(self._file)
        room = filesystem.f_bavail * filesystem.f_frsize + found.st_blocks * 512
        if disk_size > room:
            raise DiskError(
                f"its filesystem has room for {format_size(room)}, "
                f"and pool.disk_size is {format_size(disk_size)}"
            )
        try:
            os.posix_fallocate(self._file, 0, disk_size)
        except OSError:
            os.ftruncate(self._file, found.st_size)
            raise
        os.ftruncate(self._file, disk_size)


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count
