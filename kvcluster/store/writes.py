"""Chooses the tier for each page of a write, before anything is evicted for it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from kvcluster.store.records import POOL, Origin, Page, Reservation, Tenant
from kvcluster.store.tier import Tier

_OFFLOAD_PAGES = 2048  # bounds the scan, which holds the shard's lock
OFFLOAD_BYTES = 256 << 20


@dataclass(frozen=True)
class WritePlan:
    positions: dict[int, list[int]]
    """By tier, which of the keys to write there."""
    is_whole: bool
    """One tier has room for all that the chain lacks."""

    def up_to(self, end: int) -> "WritePlan":
        kept = {tier: [at for at in some if at < end] for tier, some in self.positions.items()}
        return WritePlan(kept, self.is_whole)


def plan_write(
    tiers: Sequence[Tier],
    keys: Sequence[bytes],
    origin: Origin,
    found: Sequence[Sequence[Page | None]],
    stops: Sequence[int] | None,
) -> WritePlan:
    """`found` has each tier's copies of the keys, which the caller has leased.

    A chain that fits the pool goes there, also its pages that a lower tier has: writing them again
    is faster than copying them up. A longer one goes to the first lower tier with room, and leaves
    the pool to shorter prompts. If none has room, the chain's head fills the tiers in order, up to
    the last of the `stops` that fits.
    """
    absent = [position for position, page in enumerate(found[POOL]) if page is None]
    size_at = tiers[POOL].sizes_of(keys, origin).__getitem__
    for tier in tiers:
        tier.lay_out(origin.profile.footprint if origin.profile else None)
        if sum(map(size_at, absent)) <= tier.room_for(origin.salt):
            return WritePlan({tier.number: absent}, is_whole=True)
        if tier.number == POOL:
            absent = [at for at in absent if all(copies[at] is None for copies in found)]
    positions = {}
    for tier in tiers:
        count = bisect_right(list(accumulate(map(size_at, absent))), tier.room_for(origin.salt))
        positions[tier.number], absent = absent[:count], absent[count:]
    end = last_stop(stops, absent[0]) if absent else len(keys)
    return WritePlan(positions, is_whole=False).up_to(end)


class Remainder:
    """What the disk lacks of a chain that is too long for memory, as a chain of its own."""

    def __init__(self, on_disk: Sequence[bool], stops: Sequence[int] | None) -> None:
        self._positions = [at for at, is_there in enumerate(on_disk) if not is_there]
        self._length = len(on_disk)
        self._whole_stops = stops
        self.stops = stops and [bisect_left(self._positions, stop) for stop in stops]

    def of(self, keys: Sequence[bytes]) -> list[bytes]:
        return [keys[position] for position in self._positions]

    def in_whole_chain(self, saved: Reservation) -> Reservation:
        num_pages = self._length
        if saved.num_pages < len(self._positions):
            num_pages = last_stop(self._whole_stops, self._positions[saved.num_pages])
        locations = {self._positions[at]: place for at, place in saved.locations.items()}
        return Reservation(locations, num_pages, saved.sizes)


def last_stop(stops: Sequence[int] | None, limit: int) -> int:
    """Returns the largest of the stops up to `limit`, or 0. With None, every number is one."""
    return limit if stops is None else max((stop for stop in stops if stop <= limit), default=0)


def pages_to_offload(upper: Tier, lower: Tier, wanted_bytes: int) -> list[Page]:
    """Returns the next batch to copy to the lower tier, in chain order.

        upper tier, coldest first    c c d d d . . . . .     c: already copied, so free to evict
                                     |- ahead -|             d: to copy

    It looks half the tier ahead, or as far as a waiting writer's `wanted_bytes`.
    """
    ahead = max(upper.allocator.used_bytes - upper.allocator.total_bytes // 2, wanted_bytes)
    ahead += upper.tenants.expected_bytes() if ahead > 0 else 0
    # Any further, and its pages would push each other out of the lower tier.
    ahead = min(ahead, lower.allocator.total_bytes // 2)
    batch, room, room_of = [], OFFLOAD_BYTES, dict[Tenant, float]()
    for page in upper.coldest(ahead, _OFFLOAD_PAGES):
        if (tenant := page.origin.salt) not in room_of:  # the same holds for one tenant's share
            room_of[tenant] = lower.share_for(tenant)
        room_of[tenant] -= page.size
        if room > 0 and room_of[tenant] >= 0 and page.key not in lower.pages and not page.is_spare:
            batch.append(page)
            room -= page.size
    return batch[::-1]
