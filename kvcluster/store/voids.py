"""The invalidations that have taken effect, but whose pages are not all freed yet.

Those pages are *void*: they keep their slots until sweeper.py gets to them, but no read finds them.
Memory takes no page that a pending invalidation matches, so there the origin alone tells whether a
page is void. On disk, the record must also be older than the invalidation.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from operator import attrgetter, not_

from kvcluster.store.disk.records import Record
from kvcluster.store.records import Origin, Page


@dataclass(eq=False)
class Invalidation:
    matches: Callable[[Origin], bool]
    first_new_record: int
    is_of_memory: bool
    """If not, it voids only what is on disk."""
    num_pages: int = 0
    """How many keys it has dropped so far. A key that several tiers held counts once."""
    is_done: bool = False


class Voids:
    def __init__(self) -> None:
        self.pending: list[Invalidation] = []
        """Oldest first."""
        self.num_begun = 0
        self.listings: dict[int, Callable[[Sequence[bytes]], list[bool]]] = {}
        """By tier: says which keys it lists, void or not."""

    def of_page(self, origin: Origin) -> Invalidation | None:
        for each in self.pending:
            if each.is_of_memory and each.matches(origin):
                return each
        return None

    def of_record(self, record: Record) -> Invalidation | None:
        for each in self.pending:
            if record.number < each.first_new_record and each.matches(record.origin):
                return each
        return None

    def among(self, pages: Iterable[Page]) -> list[Page]:
        """Returns those that are void."""
        by_origin = groupby(pages, attrgetter("origin")) if self.pending else ()
        return [page for origin, some in by_origin if self.of_page(origin) for page in some]

    def note_gone(self, tier: int, origin: Origin, keys: list[bytes]) -> None:
        """Counts the void pages that have left a tier, if that was their last."""
        if invalidation := self.of_page(origin):
            for number, lists in self.listings.items():
                if keys and number != tier:
                    keys = list(compress(keys, map(not_, lists(keys))))
            invalidation.num_pages += len(keys)
