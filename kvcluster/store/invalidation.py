"""Which pages an invalidation means, and which saves it voids."""

import hashlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

from kvcluster.store.records import Origin

_MEMORY_S = 600.0


def name_digest(text: str | None) -> bytes | None:
    """Stands for a salt or an adapter in a shard, which need not know the text."""
    if text is None:
        return None
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[:16]


@dataclass(frozen=True, kw_only=True)
class Selector:
    """Matches the pages that agree with every field that is set."""

    weights: str | None = None
    lora: bytes | None = None
    salt: bytes | None = None

    def matches(self, origin: Origin) -> bool:
        return (
            self.weights in (None, origin.weights)
            and self.lora in (None, origin.lora)
            and self.salt in (None, origin.salt)
        )


class Fences:
    """Keeps out writes that began before an invalidation but ask for room after it.

    Safe from many threads.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._setting = threading.Lock()
        self._until: dict[tuple[Selector, bytes], float] = {}
        self._forgotten_until = float("-inf")

    def set(self, selector: Selector, token: bytes, hold_s: float) -> None:
        """Refuses matching writes that begin up to `hold_s` from now. A repeat only shortens it."""
        with self._setting:
            now, key = self._clock(), (selector, token)
            old = [at for at in self._until.values() if at <= now - _MEMORY_S]
            self._forgotten_until = max([self._forgotten_until, *old])
            kept = {each: at for each, at in self._until.items() if at > now - _MEMORY_S}
            # Never later: a retried first call may arrive after the one that lifts its fence.
            self._until = kept | {key: min(now + hold_s, kept.get(key, math.inf))}

    def admit(self, origin: Origin, began_at: float) -> bool:
        if began_at <= self._forgotten_until:  # it may match a fence that we no longer have
            return False
        return not any(
            began_at <= until and selector.matches(origin)
            for (selector, _), until in self._until.items()
        )
