"""Moves one range over a link, through a small ring in GPU memory if its pages are on the host.

    copy engine   | fill 0 | fill 1 | fill 0 |
    wire                   | send 0 | send 1 | send 0 |

The ring has two halves, so the copy engine works on one batch while the other is on the wire. The
receiving end empties its own ring in the same way. Only the lane's thread uses it.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvcluster.copy.between import copy_between
from kvcluster.memory.extents import Extent, run_starts, runs_at
from kvcluster.memory.medium import Medium, Slots
from kvcluster.transport.nccl.fabric import Communicator, Fabric

HALF_BYTES = 32 << 20


@dataclass(frozen=True)
class Framing:
    """How a range is cut into NCCL messages, whose sizes must be the same at both ends."""

    batch_pages: int
    starts: list[int]
    """The position of each message's first page."""


class _Batch(NamedTuple):
    keys: Sequence[bytes]
    pages: Slots
    on_gpu: Slots
    """The pages themselves, or their places in the ring."""
    pieces: list[Extent]


class Ring:
    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._memory: Medium | None = None

    def framing(self, source: Sequence[int] | None, destination: Slots) -> Framing:
        """`source` has the owner's offsets, or is None if its pages will pass through its ring."""
        target = destination.offsets if self._fabric.reaches(destination.medium) else None
        in_place = [each for each in (source, target) if each is not None]
        count, size = len(destination.offsets), destination.page_bytes
        step = count if len(in_place) == 2 else max(HALF_BYTES // size, 1)
        breaks = run_starts(size, *in_place) if in_place else []
        return Framing(step, sorted({*breaks, *range(0, count, step)}))

    def send(
        self,
        link: Communicator,
        keys: Sequence[bytes],
        pages: Slots,
        framing: Framing,
        wait_for_wire: Callable[[], None],
    ) -> list[int]:
        """Returns the pages' checksums."""
        batches, checksums = list(self._batches(keys, pages, framing)), []
        _fill(batches[0])
        for batch, following in zip(batches, [*batches[1:], None], strict=True):
            link.post(batch.on_gpu.medium, batch.pieces, sending=True)
            _fill(following)
            wait_for_wire()
            checksums += self._fabric.checksums(batch.keys, batch.on_gpu)
        return checksums

    def receive(
        self,
        link: Communicator,
        keys: Sequence[bytes],
        pages: Slots,
        framing: Framing,
        wait_for_wire: Callable[[], None],
    ) -> list[int]:
        """Returns the checksums of what arrived."""
        batches, checksums = list(self._batches(keys, pages, framing)), []
        for previous, batch in zip([None, *batches], batches, strict=False):
            link.post(batch.on_gpu.medium, batch.pieces, sending=False)
            _empty(previous)
            wait_for_wire()
            checksums += self._fabric.checksums(batch.keys, batch.on_gpu)
        _empty(batches[-1])
        return checksums

    def _batches(self, keys: Sequence[bytes], pages: Slots, framing: Framing) -> Iterator[_Batch]:
        step, size, starts = framing.batch_pages, pages.page_bytes, framing.starts
        for number, first in enumerate(range(0, len(keys), step)):
            on_gpu = own = pages.part(first, first + step)
            if not self._fabric.reaches(pages.medium):
                ring = self._with_room(2 * step * size)
                on_gpu = Slots.packed(ring, number % 2 * step * size, len(own.offsets), size)
            within = starts[bisect_left(starts, first) : bisect_left(starts, first + step)]
            pieces = runs_at(on_gpu.offsets, size, [start - first for start in within])
            yield _Batch(keys[first : first + step], own, on_gpu, pieces)

    def _with_room(self, num_bytes: int) -> Medium:
        if self._memory is None or self._memory.num_bytes < num_bytes:
            self._memory = self._fabric.allocate(max(num_bytes, 2 * HALF_BYTES))
        return self._memory


def _fill(batch: _Batch | None) -> None:
    if batch and batch.on_gpu is not batch.pages:
        copy_between(batch.pages, batch.on_gpu)


def _empty(batch: _Batch | None) -> None:
    if batch and batch.on_gpu is not batch.pages:
        copy_between(batch.on_gpu, batch.pages)
