"""The small buffer through which other shards' pages stream to this shard's engines."""

import threading
from collections import deque
from collections.abc import Callable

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

    def __init__(self, medium: Medium, slot_bytes: int) -> None:
        self.medium = medium
        self.slot_bytes = slot_bytes
        self._changed = threading.Condition()
        self._free = list(range(0, medium.num_bytes, slot_bytes))
        self._queue: deque[object] = deque()

    @property
    def has_waiters(self) -> bool:
        return bool(self._queue)

    @property
    def used_bytes(self) -> int:
        return self.medium.num_bytes - len(self._free) * self.slot_bytes

    def acquire(self, is_cancelled: Callable[[], bool] = lambda: False) -> int | None:
        """Waits for a slot and returns its offset, or None once `is_cancelled`."""
        turn = object()
        with self._changed:
            self._queue.append(turn)
            self._changed.wait_for(
                lambda: is_cancelled() or (self._free and self._queue[0] is turn)
            )
            self._queue.remove(turn)
            self._changed.notify_all()
            # The slot that was freed last is the likeliest to be in the processor's cache.
            return None if is_cancelled() else self._free.pop()

    def release(self, offsets: list[int]) -> None:
        """Frees slots. It also has every waiter check whether it is cancelled."""
        with self._changed:
            self._free += offsets
            self._changed.notify_all()
