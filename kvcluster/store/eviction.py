"""Which unleased page goes next."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol


class EvictionPolicy(Protocol):
    """Sees only pages that may be evicted: a leased page is removed until its last release."""

    def add(self, key: bytes) -> None:
        """The page was just used. A chain's pages come last block first."""

    def remove(self, key: bytes) -> None: ...

    def victim(self) -> bytes | None:
        """The page to evict next, or None if there is none. It stays until removed."""

    def __iter__(self) -> Iterator[bytes]: ...


class LeastRecentlyUsed:
    """Since a chain is added last block first, a tail always goes before its prefix."""

    def __init__(self) -> None:
        self._order: OrderedDict[bytes, None] = OrderedDict()

    def add(self, key: bytes) -> None:
        self._order[key] = None

    def remove(self, key: bytes) -> None:
        del self._order[key]

    def victim(self) -> bytes | None:
        return next(iter(self._order), None)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._order)
