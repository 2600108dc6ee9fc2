"""A record is the disk's unit of writing, leasing and eviction: neighbouring pages of one size."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvcluster.store.records import Origin

ALIGNMENT = 4096
MAX_RECORD_PAGES = 256
CHECKSUM_BYTES = 8


def stride_of(page_bytes: int) -> int:
    """Returns what a page takes on disk, where each begins at an offset that direct I/O accepts."""
    return -(-page_bytes // ALIGNMENT) * ALIGNMENT


class DiskPage(NamedTuple):
    offset: int
    size: int
    checksum: bytes


@dataclass(slots=True, eq=False)
class Record:
    """A disk holds millions of pages, so a page has no object of its own."""

    offset: int
    page_bytes: int
    num_pages: int
    joined_keys: bytes
    """They are equally long."""
    origin: Origin
    checksums: bytes = b""
    state: Literal["writing", "readable", "dropped"] = "writing"
    number: int = 0
    num_leases: int = 0
    is_used: bool = False
    """It was used since it was written, or since the ring's hand last passed it."""

    @property
    def num_bytes(self) -> int:
        return self.num_pages * stride_of(self.page_bytes)

    @property
    def end(self) -> int:
        return self.offset + self.num_bytes

    def keys(self) -> list[bytes]:
        joined, step = self.joined_keys, len(self.joined_keys) // self.num_pages
        return [joined[at : at + step] for at in range(0, len(joined), step)]

    def page(self, index: int) -> DiskPage:
        checksum = self.checksums[index * CHECKSUM_BYTES : (index + 1) * CHECKSUM_BYTES]
        return DiskPage(self.offset + index * stride_of(self.page_bytes), self.page_bytes, checksum)
