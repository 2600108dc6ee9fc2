"""What the links need from NCCL and the device."""

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from kvcluster.errors import TransferError
from kvcluster.memory.extents import Extent
from kvcluster.memory.medium import Medium, Slots

_POLL_S = 1e-4


class Communicator(Protocol):
    """Joins two GPUs. Used only from the lane's thread."""

    def post(self, medium: Medium, pieces: Sequence[Extent], sending: bool) -> None:
        """Returns without waiting for the peer. Then call `is_done` until it says yes."""

    def is_done(self) -> bool:
        """Raises if the link has failed."""

    def abort(self) -> None:
        """Returns when the device has stopped touching the posted pieces."""


class Fabric(Protocol):
    def unique_id(self) -> bytes:
        """Holds a thread and a listening socket until both ends have joined with it."""

    def join(self, unique_id: bytes, rank: int) -> Communicator:
        """Connects both directions. Blocks, beyond any abort, until the peer joins too."""

    def reaches(self, medium: Medium) -> bool:
        """True if NCCL and the checksum kernel can use the medium's bytes where they are."""

    def allocate(self, num_bytes: int) -> Medium:
        """Returns a medium that it reaches."""

    def checksums(self, keys: Sequence[bytes], pages: Slots) -> list[int]: ...


def finish(
    communicator: Communicator, deadline: float, cancel: threading.Event | None = None
) -> None:
    """Polls, since waiting on the stream would never end if the peer had died."""
    while not communicator.is_done():
        if time.monotonic() > deadline or (cancel and cancel.is_set()):
            raise TransferError("the peer did not finish in time")
        time.sleep(_POLL_S)
