"""A pool in shared memory."""

import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kvcluster.config.sizes import format_size
from kvcluster.errors import PoolError
from kvcluster.transfer.extents import Extent, joint_pieces

SHARED_MEMORY_FOLDER = "/dev/shm"


class HostMemory:
    """A file with no name, shared by descriptor: it goes when its last user does."""

    def __init__(self, descriptor: int, num_bytes: int, prefault: bool) -> None:
        """Takes over `descriptor`. `prefault` fills the page tables now, not in the first loads."""
        self.descriptor = descriptor
        self.num_bytes = num_bytes
        weakref.finalize(self, os.close, descriptor)
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if prefault else 0)
        self._view = memoryview(mmap.mmap(descriptor, num_bytes, flags))
        self.array = np.frombuffer(self._view, np.uint8)

    @classmethod
    def allocate(cls, num_bytes: int) -> "HostMemory":
        free = shutil.disk_usage(SHARED_MEMORY_FOLDER).free
        too_large = PoolError(
            f"a pool of {format_size(num_bytes)} does not fit in {SHARED_MEMORY_FOLDER}, "
            f"which has {format_size(free)} free; lower pool.size or enlarge it"
        )
        if num_bytes > free:
            raise too_large
        with tempfile.TemporaryFile(dir=SHARED_MEMORY_FOLDER) as file:
            try:
                # Claims every byte now. A sparse file would fail later, as a SIGBUS.
                os.posix_fallocate(file.fileno(), 0, num_bytes)
            except OSError:
                raise too_large from None
            return cls(os.dup(file.fileno()), num_bytes, prefault=True)

    def copy_from(
        self, other: "HostMemory", source: Sequence[Extent], destination: Sequence[Extent]
    ) -> None:
        for (origin, size), (target, _) in joint_pieces(source, destination):
            self.array[target : target + size] = other.array[origin : origin + size]

    @contextmanager
    def readable(self, pages: Sequence[Extent]) -> Iterator[list[memoryview]]:
        """The pages themselves, for a socket to read or fill."""
        yield [self._view[offset : offset + size] for offset, size in pages]

    writable = readable
