"""A deployment's latest invalidations, of which every slab keeps a copy.

A ledger's *position* counts what it has learned. A record on disk notes the position at which it
was written, and is void if a later entry matches it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, product

from kvcluster.store.invalidation import Selector, name_digest
from kvcluster.store.records import Origin

MAX_ENTRIES = 4096

Pattern = tuple[bytes | None, bytes | None, bytes | None]
"""The digests of a selector's weights, adapter and salt. None matches any."""
_weights_digest = lru_cache(1024)(name_digest)


@dataclass
class Ledger:
    entries: dict[tuple[bytes, int], Pattern] = field(default_factory=dict)
    """In the order learned. Each life of a supervisor is an author, and numbers its own from 1."""
    forgotten: dict[bytes, int] = field(default_factory=dict)
    """By author, the number up to which its entries are no longer kept."""
    first_position: int = 0

    @classmethod
    def of(cls, author: bytes, number: int, selector: Selector) -> "Ledger":
        return cls(
            {(author, number): (name_digest(selector.weights), selector.lora, selector.salt)}
        )

    @property
    def position(self) -> int:
        return self.first_position + len(self.entries)

    def copy(self) -> "Ledger":
        return Ledger(dict(self.entries), dict(self.forgotten), self.first_position)

    def counts(self) -> dict[bytes, int]:
        """Returns how many of each author's entries it has learned."""
        kept = (author for author, n in self.entries if n > self.forgotten.get(author, 0))
        return Counter(kept) + Counter(self.forgotten)

    def merge(self, other: "Ledger") -> None:
        """Learns the other's entries. Missing one that it has forgotten voids all older records."""
        for author, last in other.forgotten.items():
            numbers = range(self.forgotten.get(author, 0) + 1, last + 1)
            if not all((author, number) in self.entries for number in numbers):
                self.first_position, self.forgotten[author] = self.position + 1, last
        for (author, number), pattern in other.entries.items():
            if number > self.forgotten.get(author, 0):
                self.entries.setdefault((author, number), pattern)
        for author, number in list(islice(self.entries, max(len(self.entries) - MAX_ENTRIES, 0))):
            del self.entries[author, number]
            self.forgotten[author] = max(number, self.forgotten.get(author, 0))
            self.first_position += 1

    def voider(self) -> Callable[[Origin, int], bool]:
        """Returns a test of whether a record of that origin and position is void, as of now."""
        first, last = self.first_position, self.position
        latest = {pattern: at for at, pattern in enumerate(self.entries.values(), first)}

        def is_void(origin: Origin, position: int) -> bool:
            names = _weights_digest(origin.weights), origin.lora, origin.salt
            patterns = product(*((None, name) for name in names))
            return not first <= position <= last or any(
                latest.get(pattern, -1) >= position  # type: ignore[arg-type]
                for pattern in patterns
            )

        return is_void
