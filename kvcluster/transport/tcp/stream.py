"""A range on a TCP connection, which then serves the next one.

    reader: `REQUEST`, then the pages' positions as 32-bit numbers
    owner:  0 (the ticket is refused), or 1, the bytes, their checksum, and 1 or 0 (lease lost)

Both ends already know the keys and sizes, so no length of a page is taken from the wire. The
checksum is seeded with the keys, so that the right bytes under the wrong keys fail too.
"""

import struct
from collections.abc import Iterator, Sequence

import xxhash

from kvcluster.memory.extents import Extent, batches
from kvcluster.memory.medium import Slots
from kvcluster.protocol.peer import TICKET_BYTES
from kvcluster.transport.tcp.wire import Wire

MAGIC = b"KVC2"
REQUEST = struct.Struct(f"<4s{TICKET_BYTES}sH")
"""The magic, the ticket and the number of pages."""
IDLE_S = 10.0
"""The owner closes a connection that has been unused for so long."""
_BATCH_EXTENTS = 512  # under the kernel's limit on buffers in one call


def request_for(ticket: bytes, pages: Sequence[int]) -> bytes:
    return REQUEST.pack(MAGIC, ticket, len(pages)) + struct.pack(f"<{len(pages)}I", *pages)


def read_positions(wire: Wire, count: int) -> list[int]:
    return list(struct.unpack(f"<{count}I", wire.read(4 * count)))


def send_pages(wire: Wire, keys: Sequence[bytes], slots: Slots) -> bytes:
    """Returns their checksum."""
    checksum = _checksum_for(keys)
    for batch in _batches(slots):
        with slots.medium.readable(batch) as views:
            for view in views:
                checksum.update(view)
            wire.send(views)
    return checksum.digest()


def receive_pages(wire: Wire, keys: Sequence[bytes], slots: Slots) -> bytes:
    """Returns the checksum of what arrived."""
    checksum = _checksum_for(keys)
    for batch in _batches(slots):
        with slots.medium.writable(batch) as views:
            wire.receive(views)
            for view in views:
                checksum.update(view)
    return checksum.digest()


def _checksum_for(keys: Sequence[bytes]) -> xxhash.xxh3_64:
    return xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(b"".join(keys)))


def _batches(slots: Slots) -> Iterator[list[Extent]]:
    return batches(slots.extents(), slots.medium.batch_bytes, _BATCH_EXTENTS)
