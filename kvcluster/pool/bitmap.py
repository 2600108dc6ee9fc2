"""A set of small integers whose first or last member in a range is found in near-constant time."""

_SHIFT = 10


class Bitmap:
    def __init__(self, size: int) -> None:
        self.bits = bytearray(size)
        """A byte for each number. Clear them freely, but set them only through `add`."""
        # Searches skip each chunk that an earlier search found empty.
        self._maybe = bytearray((size >> _SHIFT) + 1)

    def add(self, start: int, stop: int) -> None:
        if stop == start + 1:
            self.bits[start] = self._maybe[start >> _SHIFT] = 1
        elif start < stop:
            self.bits[start:stop] = b"\1" * (stop - start)
            first, last = start >> _SHIFT, (stop - 1) >> _SHIFT
            self._maybe[first : last + 1] = b"\1" * (last + 1 - first)

    def discard(self, start: int, stop: int) -> None:
        if start < stop:
            self.bits[start:stop] = bytes(stop - start)

    def find(self, start: int, stop: int, *, highest: bool = False) -> int | None:
        search = bytearray.rfind if highest else bytearray.find
        while start < stop:
            chunk = search(self._maybe, 1, start >> _SHIFT, ((stop - 1) >> _SHIFT) + 1)
            if chunk < 0:
                break
            low, high = chunk << _SHIFT, (chunk + 1) << _SHIFT
            found = search(self.bits, 1, max(low, start), min(high, stop))
            if found >= 0:
                return found
            if self.bits.find(1, low, high) < 0:
                self._maybe[chunk] = 0
            start, stop = (start, low) if highest else (high, stop)
        return None
