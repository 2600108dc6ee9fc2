"""A TCP pull's pages at one end, as one run of bytes that its streams share evenly."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import xxhash

from kvcluster.memory.extents import Extent, batches, cut, joined
from kvcluster.memory.mapping import PoolMemory
from kvcluster.transport.tcp.wire import Wire

_BATCH_PIECES = 512  # under the kernel's limit on buffers in one call


class Readable(Protocol):
    batch_bytes: int
    """How much a socket should take from it, or give it, at a time."""

    def readable(self, pages: Sequence[Extent]) -> AbstractContextManager[list[memoryview]]: ...


class Cargo:
    """A share's checksum follows it. It is seeded, so that the right bytes under the wrong keys,
    or on the wrong stream, fail too."""

    def __init__(self, keys: Sequence[bytes], pages: Sequence[Extent], num_streams: int) -> None:
        self._pieces = joined(pages)
        self._seed = xxhash.xxh3_64_intdigest(b"".join(keys))
        self._num_streams = num_streams

    def send(self, stream: int, wire: Wire, memory: Readable) -> None:
        checksum = xxhash.xxh3_64(seed=self._seed ^ stream)
        for batch in self._batches(stream, memory.batch_bytes):
            with memory.readable(batch) as views:
                for view in views:
                    checksum.update(view)
                wire.send(views)
        wire.write(checksum.digest())

    def receive(self, stream: int, wire: Wire, memory: PoolMemory) -> bool:
        """True if it came intact."""
        checksum = xxhash.xxh3_64(seed=self._seed ^ stream)
        for batch in self._batches(stream, memory.batch_bytes):
            with memory.writable(batch) as views:
                wire.receive(views)
                for view in views:
                    checksum.update(view)
        return wire.read(checksum.digest_size) == checksum.digest()

    def _batches(self, stream: int, max_bytes: int) -> Iterator[list[Extent]]:
        num_bytes = sum(piece.size for piece in self._pieces)
        span = range(*(num_bytes * n // self._num_streams for n in (stream, stream + 1)))
        pieces = list(cut(self._pieces, span, max_bytes))
        return (pieces[batch] for batch in batches(pieces, max_bytes, _BATCH_PIECES))
