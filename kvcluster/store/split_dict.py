"""A dict that never has to rehash many keys at once."""

from collections.abc import Iterable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_MAX_WHOLE = 1 << 15
_PARTS = 509  # a prime, since each part goes by the low bits of the same hash


class SplitDict(Generic[Value]):
    """Python rebuilds a dict whenever enough keys have come and gone, and with millions of them
    that stops every thread for a long time. So a large one is split into parts by the keys' hashes.
    A small one stays whole, which is faster to search."""

    def __init__(self) -> None:
        self._whole: dict[bytes, Value] = {}
        self._parts: list[dict[bytes, Value]] = []

    def get(self, key: bytes) -> Value | None:
        return (self._parts[hash(key) % _PARTS] if self._parts else self._whole).get(key)

    def find(self, keys: Iterable[bytes]) -> list[Value | None]:
        if parts := self._parts:
            return [parts[hash(key) % _PARTS].get(key) for key in keys]
        return list(map(self._whole.get, keys))

    def has(self, keys: Iterable[bytes]) -> list[bool]:
        if parts := self._parts:
            return [key in parts[hash(key) % _PARTS] for key in keys]
        return list(map(self._whole.__contains__, keys))

    def setdefault(self, keys: Iterable[bytes], values: Iterable[Value]) -> list[Value]:
        """Returns the value that each key then has."""
        if len(self._whole) > _MAX_WHOLE:
            whole, self._whole, self._parts = self._whole, {}, [{} for _ in range(_PARTS)]
            self.setdefault(whole, whole.values())
        if parts := self._parts:
            pairs = zip(keys, values, strict=True)
            return [parts[hash(key) % _PARTS].setdefault(key, value) for key, value in pairs]
        return list(map(self._whole.setdefault, keys, values))

    def remove(self, keys: Iterable[bytes]) -> None:
        if parts := self._parts:
            for key in keys:
                del parts[hash(key) % _PARTS][key]
        else:
            whole = self._whole
            for key in keys:
                del whole[key]
