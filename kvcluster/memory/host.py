"""Host memory: a pool that other processes map, or a tier that only its shard sees."""

import contextlib
import mmap
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kvcluster.config.sizes import format_size
from kvcluster.copy.host_copy import copy_extents
from kvcluster.errors import PoolError
from kvcluster.memory.extents import Extent

SHARED_MEMORY_FOLDER = "/dev/shm"
_CGROUP_FOLDER = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """What this process could take without swapping or passing its container's limit."""
    available = 1024 * _figure(Path("/proc/meminfo"), "MemAvailable:")
    with contextlib.suppress(OSError, ValueError):  # there is no limit
        limit = int((_CGROUP_FOLDER / "memory.max").read_text())
        used = sum(_figure(_CGROUP_FOLDER / "memory.stat", kind) for kind in ("anon", "shmem"))
        available = min(available, max(limit - used, 0))
    return available


def _figure(path: Path, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


class HostBuffer:
    batch_bytes = 512 << 10  # stays in a core's cache between a checksum and a socket

    def __init__(self, mapping: mmap.mmap) -> None:
        self.num_bytes = len(mapping)
        self._view = memoryview(mapping)
        self.array = np.frombuffer(self._view, np.uint8)
        self.pointer: int = self.array.ctypes.data

    @staticmethod
    def private(num_bytes: int) -> "HostBuffer":
        """For a host tier. It takes no room in /dev/shm."""
        free = available_bytes()
        too_large = PoolError(
            f"a host tier of {format_size(num_bytes)} does not fit in memory, "
            f"which has {format_size(free)} free; lower pool.host_size"
        )
        if num_bytes > free:
            raise too_large
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        try:
            return HostBuffer(mmap.mmap(-1, num_bytes, flags))
        except OSError:
            raise too_large from None

    def copy_from(
        self, other: "HostBuffer", source: Sequence[Extent], destination: Sequence[Extent]
    ) -> None:
        copy_extents(self.array, destination, other.array, source)

    @contextmanager
    def readable(self, pages: Sequence[Extent]) -> Iterator[list[memoryview]]:
        """The pages themselves, for a socket to read or fill."""
        yield [self._view[offset : offset + size] for offset, size in pages]

    writable = readable


class HostMemory(HostBuffer):
    """A file with no name, shared by descriptor: it goes when its last user does."""

    def __init__(self, descriptor: int, num_bytes: int, prefault: bool) -> None:
        """Takes over `descriptor`. `prefault` fills the page tables now, not in the first loads."""
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if prefault else 0)
        super().__init__(mmap.mmap(descriptor, num_bytes, flags))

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
