"""Host memory: a host tier, and the pool and the window of a shard without a GPU."""

import contextlib
import ctypes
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
from kvcluster.errors import PoolError
from kvcluster.memory.extents import Extent

SHARED_MEMORY_FOLDER = "/dev/shm"
_CGROUP_FOLDER = Path("/sys/fs/cgroup")
_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE, _MADV_COLLAPSE, _MAP_FIXED = 23, 25, 0x10
_HUGE_PAGE_BYTES = 2 << 20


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
    """A `Medium` in this process's own memory."""

    batch_bytes = 512 << 10  # stays in a core's cache between a checksum and a socket

    def __init__(self, mapping: mmap.mmap) -> None:
        self.num_bytes = len(mapping)
        self._view = memoryview(mapping)
        self.array = np.frombuffer(self._view, np.uint8)
        self.pointer: int = self.array.ctypes.data

    @contextmanager
    def readable(self, extents: Sequence[Extent]) -> Iterator[list[memoryview]]:
        yield [self._view[offset : offset + size] for offset, size in extents]

    writable = readable

    def populate(self, start: int, num_bytes: int) -> None:
        """Fills the page tables, so that no copy waits for them. An old kernel ignores it."""
        address, size = ctypes.c_void_p(self.pointer + start), ctypes.c_size_t(num_bytes)
        _LIBC.madvise(address, size, _MADV_POPULATE_WRITE)  # mmap's own would hold the GIL


class HostMemory(HostBuffer):
    """A file with no name, shared by descriptor: it goes when its last user does."""

    def __init__(self, descriptor: int, num_bytes: int, prefault: bool) -> None:
        """Takes over `descriptor`. `prefault` fills the page tables now, not in the first loads."""
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if prefault else 0)
        super().__init__(mmap.mmap(descriptor, num_bytes, flags))

    def gather_into_huge_pages(self) -> None:
        """A disk then fills it in a few long pieces, and not 4 KiB at a time. Before Linux 6.1, or
        without free huge pages, it stays as it is."""
        # The kernel does this only through an aligned mapping, which Python's mmap cannot ask for.
        with mmap.mmap(-1, self.num_bytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE) as reserved:
            start = ctypes.addressof(ctypes.c_char.from_buffer(reserved))
            place = (
                ctypes.c_void_p(start + -start % _HUGE_PAGE_BYTES),
                ctypes.c_size_t(self.num_bytes),
            )
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            _LIBC.mmap(*place, access, flags, self.descriptor, ctypes.c_long(0))
            _LIBC.madvise(*place, _MADV_COLLAPSE)
        self.populate(0, self.num_bytes)

    @classmethod
    def allocate_pool(cls, num_bytes: int) -> "HostMemory":
        free = shutil.disk_usage(SHARED_MEMORY_FOLDER).free
        refusal = (
            f"a pool of {format_size(num_bytes)} does not fit in {SHARED_MEMORY_FOLDER}, "
            f"which has {format_size(free)} free; lower pool.size or enlarge it"
        )
        with tempfile.TemporaryFile(dir=SHARED_MEMORY_FOLDER) as file:
            return cls._fill(file.fileno(), num_bytes, free, refusal)

    @classmethod
    def allocate(cls, num_bytes: int, what: str = "a host tier") -> "HostMemory":
        """For a host tier or a window. It takes no room in /dev/shm."""
        free = available_bytes()
        refusal = (
            f"{what} of {format_size(num_bytes)} does not fit in memory, "
            f"which has {format_size(free)} free; lower pool.host_size"
        )
        with open(os.memfd_create("kvcluster"), "wb") as file:
            return cls._fill(file.fileno(), num_bytes, free, refusal)

    @classmethod
    def _fill(cls, descriptor: int, num_bytes: int, free_bytes: int, refusal: str) -> "HostMemory":
        if num_bytes > free_bytes:
            raise PoolError(refusal)
        try:
            # This takes every byte now. A sparse file would fail later, as a SIGBUS.
            os.posix_fallocate(descriptor, 0, num_bytes)
        except OSError:
            raise PoolError(refusal) from None
        return cls(os.dup(descriptor), num_bytes, prefault=True)
