"""Whose pages fill a tier."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import TypeVar

from kvcluster.store.profiles import Profile
from kvcluster.store.records import Origin, Page, Tenant

Key = TypeVar("Key")

_RECENT_WRITERS = 16


class LayoutUsage:
    """The bytes of readable pages."""

    def __init__(self, group_names: Sequence[str]) -> None:
        """`group_names` are for pages that have no profile."""
        self.bytes: Counter[tuple[Profile | None, int]] = Counter()
        """By profile and layer group."""
        self._group_names = group_names

    def add(self, pages: Sequence[Page], sign: int = 1) -> None:
        for origin, some in by_origin(pages):
            by_group: dict[int, int] = {}
            for page in some:
                by_group[page.key[0]] = by_group.get(page.key[0], 0) + page.size
            for group, num_bytes in by_group.items():
                self.change(origin.profile, group, sign * num_bytes)

    def change(self, profile: Profile | None, group: int, num_bytes: int) -> None:
        _change(self.bytes, (profile, group), num_bytes)

    def profiles(self) -> list[Profile]:
        """Oldest first."""
        return list(dict.fromkeys(profile for profile, _ in self.bytes if profile))

    def by_sub_pool(self) -> dict[str, int]:
        totals = Counter(dict.fromkeys(self._group_names, 0))
        for (profile, group), num_bytes in self.bytes.items():
            totals[(profile.sub_pools if profile else self._group_names)[group]] += num_bytes
        return dict(totals)

    def by_model(self) -> dict[str, int]:
        totals = Counter[str]()
        for (profile, _), num_bytes in self.bytes.items():
            totals[profile.model if profile else ""] += num_bytes
        return dict(totals)


class TenantUsage:
    """The bytes of each tenant's slots, also those that are still being written."""

    def __init__(self, limit_bytes: float) -> None:
        self.limit_bytes = limit_bytes
        """What one tenant may keep at the others' expense."""
        self.bytes: Counter[Tenant] = Counter()
        self.total_bytes = 0
        self._by_magnitude = defaultdict[int, dict[Tenant, None]](dict)
        """By the number of bits in their bytes."""
        self._over: set[Tenant] = set()
        self._writes: dict[Tenant, int] = {}

    def change(self, tenant: Tenant, num_bytes: int) -> None:
        before = self.bytes[tenant]
        _change(self.bytes, tenant, num_bytes)
        self.total_bytes += num_bytes
        if (old := before.bit_length()) != (new := (before + num_bytes).bit_length()):
            self._by_magnitude[old].pop(tenant, None)
            if new:
                self._by_magnitude[new][tenant] = None
        if before + num_bytes > self.limit_bytes:
            self._over.add(tenant)
        else:
            self._over.discard(tenant)

    def remove(self, pages: Sequence[Page]) -> None:
        for origin, some in by_origin(pages):
            self.change(origin.salt, -sum(map(attrgetter("size"), some)))

    def largest(self, count: int) -> list[Tenant]:
        """Returns so many tenants, in no order. None that it leaves out has twice the bytes of
        one that it returns."""
        groups = (self._by_magnitude[bits] for bits in sorted(self._by_magnitude, reverse=True))
        return list(islice(chain.from_iterable(map(reversed, groups)), count))

    def note_write(self, writer: Tenant, num_bytes: int) -> None:
        self._writes.pop(writer, None)
        self._writes[writer] = num_bytes
        if len(self._writes) > _RECENT_WRITERS:
            del self._writes[next(iter(self._writes))]

    def excess(self, writes: Mapping[Tenant, int]) -> dict[Tenant, float]:
        """Returns the bytes by which tenants would be over the limit after those writes."""
        totals = {each: self.bytes[each] + writes.get(each, 0) for each in (*self._over, *writes)}
        limit = self.limit_bytes
        return {each: total - limit for each, total in totals.items() if total > limit}

    def expected_excess(self) -> dict[Tenant, float]:
        """As if each recent writer wrote as much again, which would evict its own pages."""
        return self.excess(self._writes)

    def expected_bytes(self) -> int:
        """Returns how much of `expected_excess` may never be evicted, since it is only expected."""
        return sum(self._writes.get(each, 0) for each in self.expected_excess())


def by_origin(pages: Sequence[Page]) -> Iterator[tuple[Origin, Iterator[Page]]]:
    return groupby(pages, attrgetter("origin"))


def _change(counts: Counter[Key], key: Key, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
