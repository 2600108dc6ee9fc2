"""How much a shard has lately exchanged with each peer, which decides who has an NCCL link."""

import threading
from collections.abc import Callable, Collection, Iterable

_HALF_LIFE_S = 60.0
_MARGIN = 2.0
MIN_GAIN_BYTES = 1 << 30
"""A join stops NCCL on both GPUs for seconds, so links change hands only for a clear gain."""


class Traffic:
    """Safe from many threads."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._counted: dict[bytes, tuple[float, float]] = {}
        """By peer: bytes, and when they were counted."""

    def recent_bytes(self, peer: bytes) -> float:
        num_bytes, at = self._counted.get(peer, (0.0, self._clock()))
        return float(num_bytes * 0.5 ** ((self._clock() - at) / _HALF_LIFE_S))

    def add(self, peer: bytes, num_bytes: float) -> None:
        with self._lock:
            self._counted[peer] = self.recent_bytes(peer) + num_bytes, self._clock()

    def raise_to(self, peer: bytes, num_bytes: float) -> None:
        with self._lock:
            self._counted[peer] = max(self.recent_bytes(peer), num_bytes), self._clock()

    def justifies(self, peer: bytes, linked: Iterable[bytes]) -> bool:
        """True if the peer should have the least used of these links."""
        least = min(map(self.recent_bytes, linked))
        return self.recent_bytes(peer) > _MARGIN * least + MIN_GAIN_BYTES

    def keep_only(self, peers: Collection[bytes]) -> None:
        with self._lock:
            self._counted = {peer: each for peer, each in self._counted.items() if peer in peers}
