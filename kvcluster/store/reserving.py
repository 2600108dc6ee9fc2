"""One write while it gathers its room, from the lease's opening to the `Reservation`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby

from kvcluster.store.leases import Lease
from kvcluster.store.records import Location, Origin, Page, Reservation, Tenant
from kvcluster.store.tier import Evictable, Tier


class WouldLosePagesError(Exception):
    """A write needs `num_bytes` more in a protected tier, whose next victim has no other copy."""

    def __init__(self, tier: int, num_bytes: int) -> None:
        self.tier, self.num_bytes = tier, num_bytes


class Reserving:
    """A position is a place in `keys`."""

    def __init__(
        self,
        tiers: Sequence[Tier],
        lease: Lease,
        release: Callable[[], object],
        keys: Sequence[bytes],
        origin: Origin | Mapping[bytes, Origin],
        only_in: Tier | None = None,
    ) -> None:
        """Leases the copies that exist, or room for a chain's tail could come from its prefix.
        It calls `release` before it raises."""
        self.lease = lease
        self.found: list[list[Page | None]] = [
            tier.find(keys) if only_in in (None, tier) else [None] * len(keys) for tier in tiers
        ]
        """By tier and position: the page that was there, or that has been reserved since."""
        self._tiers = tiers
        self._release = release
        self._keys = keys
        self._origin = origin
        for tier, copies in zip(tiers, self.found, strict=True):
            lease.pages[tier.number] = list(filter(None, copies))
            tier.hold(lease.pages[tier.number])

    @property
    def num_leading(self) -> int:
        """How many of the first keys have a page in some tier."""
        found = self.found
        present: Iterable[object] = (
            found[0] if len(found) == 1 else map(any, zip(*found, strict=True))
        )
        flags = list(map(bool, present))
        return flags.index(False) if False in flags else len(flags)

    def absent_from(self, tier: int) -> list[int]:
        return [at for at, page in enumerate(self.found[tier]) if page is None]

    def reserve(self, tier: Tier, positions: list[int], evictable: Evictable) -> bool:
        """Gives each tenant's first positions a slot, as far as it can. True if all have one."""
        copies, start, refused = self.found[tier.number], 0, set[Tenant]()
        for keys, origin in self._by_origin(positions):
            try:
                pages = [] if origin.salt in refused else tier.allocate(keys, origin, evictable)
            except BaseException:
                self._release()
                raise
            self.lease.pages[tier.number] += pages
            for position, page in zip(positions[start : start + len(pages)], pages, strict=True):
                copies[position] = page
            start += len(keys)
            if len(pages) < len(keys):
                refused.add(origin.salt)
        return not refused

    def reserve_without_loss(self, tier: Tier, positions: list[int], has_copy: Evictable) -> None:
        """Raises `WouldLosePagesError` rather than evict a page for which `has_copy` is false."""
        if self.reserve(tier, positions, has_copy) or not has_copy:
            return
        if tier.was_held_back or (tier.is_copying and tier.order.victim()):
            lacking = self._by_origin([at for at in positions if not self.found[tier.number][at]])
            self._release()
            raise WouldLosePagesError(tier.number, sum(sum(tier.sizes_of(*e)) for e in lacking))

    def cut(self, num_pages: int) -> None:
        for tier, pages in zip(self._tiers, self.found, strict=True):
            tier.let_go(list(filter(None, pages[num_pages:])))
            del pages[num_pages:]

    def reservation(self) -> Reservation:
        """Also puts the lease's pages in chain order."""
        locations, sizes = dict[int, Location](), list[int]()
        for tier, copies in zip(self._tiers, self.found, strict=True):
            self.lease.pages[tier.number] = list(filter(None, copies))
            new = {at: page for at, page in enumerate(copies) if page and not page.committed}
            locations.update(zip(new, tier.locations(list(new.values())), strict=True))
            sizes += [page.size for page in new.values()]
        return Reservation(locations, self.num_leading, sizes)

    def _by_origin(self, positions: list[int]) -> list[tuple[list[bytes], Origin]]:
        keys, origin = [self._keys[position] for position in positions], self._origin
        if isinstance(origin, Origin):
            return [(keys, origin)] if keys else []
        return [(list(some), shared) for shared, some in groupby(keys, origin.__getitem__)]
