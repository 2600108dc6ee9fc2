"""The small buffer through which pages stream from other shards and from disks."""

import threading
from collections import deque
from collections.abc import Callable

from kvcluster.errors import TransferError
from kvcluster.memory.medium import Medium

_ALIGNMENT = 256
_ON_HOST = 8, 8 << 20
_ON_GPU = 4, 64 << 20  # larger, since each range over NCCL costs two Ray calls


def window_shape(pool_bytes: int, largest_page: int, *, on_gpu: bool) -> tuple[int, int]:
    """Returns the number of slots and their size. A small pool gets a window as small."""
    num_slots, slot_bytes = _ON_GPU if on_gpu else _ON_HOST
    total = min(num_slots * slot_bytes, pool_bytes)
    slot_bytes = -(-max(total // num_slots, largest_page) // _ALIGNMENT) * _ALIGNMENT
    return max(total // slot_bytes, 2), slot_bytes


class Window:
    """Each slot holds one range. Loads get slots in the order in which they asked, so all go on."""

    def __init__(self, medium: Medium, slot_bytes: int, number: int) -> None:
        self.number = number
        """Among the shard's media."""
        self.medium = medium
        self.slot_bytes = slot_bytes
        self._changed = threading.Condition()
        self._free = list(range(0, medium.num_bytes, slot_bytes))
        self._num_usable = len(self._free)
        self._queue: deque[tuple[object, object]] = deque()
        """Each waiter's own token, and the load that it waits for."""

    @property
    def used_bytes(self) -> int:
        return self.medium.num_bytes - len(self._free) * self.slot_bytes

    def has_waiters_besides(self, load: object) -> bool:
        with self._changed:
            return any(each is not load for _, each in self._queue)

    def acquire(self, load: object, is_cancelled: Callable[[], bool] = lambda: False) -> int:
        """Waits for a slot and returns its offset. Raises `TransferError` once `is_cancelled`, or
        if every slot has been retired."""
        turn = object(), load

        def must_give_up() -> bool:
            return is_cancelled() or not self._num_usable

        with self._changed:
            self._queue.append(turn)
            self._changed.wait_for(
                lambda: must_give_up() or (self._free and self._queue[0] is turn)
            )
            self._queue.remove(turn)
            self._changed.notify_all()
            if must_give_up():
                raise TransferError("the window has no slot for this load", "stuck")
            return self._free.pop()  # the last one freed is the likeliest to be in a CPU's cache

    def try_acquire(self, timeout_s: float) -> int | None:
        """As `acquire`, for a window whose users take no turns. None if no slot came free."""
        with self._changed:
            return (
                self._free.pop() if self._changed.wait_for(lambda: self._free, timeout_s) else None
            )

    def release(self, offsets: list[int]) -> None:
        """Frees slots. It also has every waiter check whether it is cancelled."""
        with self._changed:
            self._free += offsets
            self._changed.notify_all()

    def retire(self) -> None:
        """The caller will never release its slot, since a stuck device may yet write to it."""
        with self._changed:
            self._num_usable -= 1
            self._changed.notify_all()
