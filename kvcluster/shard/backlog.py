"""The changes to one tier that the index has not heard of yet."""

from collections.abc import Iterable, Sequence
from itertools import islice


class Backlog:
    """A page that comes and goes cancels out, which bounds it while the index is down."""

    def __init__(self, stored: Iterable[bytes] = ()) -> None:
        self.added = dict.fromkeys(stored)
        self.removed: dict[bytes, None] = {}

    def note(self, keys: Sequence[bytes], *, is_stored: bool) -> None:
        same, opposite = (self.added, self.removed) if is_stored else (self.removed, self.added)
        same.update(dict.fromkeys(keys))
        if opposite:
            for key in opposite.keys() & keys:
                del opposite[key], same[key]

    def take_added(self, limit: int) -> list[bytes]:
        return _take(self.added, limit)

    def take_removed(self, limit: int) -> list[bytes]:
        return _take(self.removed, limit)


def _take(keys: dict[bytes, None], limit: int) -> list[bytes]:
    taken = list(islice(keys, limit))
    for key in taken:
        del keys[key]
    return taken
