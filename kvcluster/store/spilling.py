"""Makes the shards' stores act as one cache. It moves no bytes and takes no lock.

    coldest first    free  s s s  c c | c c c c c c | . . . . . .     s: spare   c: last copy
                     |-- headroom ----|-- offered --|

Spills leave from a shard's last tier and land in the peer's, since that is where pages die. The
headroom is what this shard's next saves will take, so the last copies in it are spilled, if a peer
offers room or colder pages. A shard with no engine has no headroom, and only receives.

    each heartbeat   ask a few neighbours for their `gossip`, and pass each one's latest to `hear`
    after a save     while `spill := plan()`, have `spill.peer` fetch it, and `mark_spare` what
                     the peer then has
    after a pull     the *owner* calls `kept_by_peer` with the keys that the puller stored

A pull makes the owner's copy the spare one, not the puller's. The puller is about to save the
prefix's new tail, and would otherwise evict the prefix from under it.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from kvcluster.store.eviction.policy import EvictionPolicy
from kvcluster.store.records import Origin, Page
from kvcluster.store.tier import Tier

_MAX_PAGES = 4096  # bounds a scan, which holds the shard's lock
_MAX_SPARE_PAGES = 1 << 14  # bounds the walk to the last copies, which come after all spare ones
_BATCH_BYTES = 256 << 20
_BATCH_PAGES = 4096
_STEPS = 8
_MIN_GAIN = 1.0
"""A page is spilled only to live longer by this multiple of its shard's time to refill.
It is held twice until it is evicted, so among equally busy shards spilling would lose hits."""
_HOT_S = 10.0
_MAX_PULLED_PREFIXES = 1024


@dataclass(frozen=True, kw_only=True)
class Gossip:
    """What a shard tells its peers."""

    number: int
    room_bytes: int
    """Free or spare, beyond its headroom."""
    cold: tuple[tuple[float, int], ...]
    """The last copies that it would give up next, coldest first: (highest priority, bytes).
    It is empty while very many pages are spare."""
    recent_saves: bytes
    """For the peers' eviction policies."""


@dataclass(frozen=True, kw_only=True)
class Spill:
    peer: bytes
    keys: list[bytes]
    """Warmest first, so prefixes before their tails. They may be of several chains."""
    origins: list[Origin]
    priorities: list[float]

    def part(self, wanted: Iterable[bool]) -> "Spill":
        chosen = [position for position, is_wanted in enumerate(wanted) if is_wanted]
        return Spill(
            peer=self.peer,
            keys=[self.keys[each] for each in chosen],
            origins=[self.origins[each] for each in chosen],
            priorities=[self.priorities[each] for each in chosen],
        )


@dataclass
class _PeerRoom:
    number: int
    steps: list[tuple[float, int]]
    """(due time, bytes) of what the peer would give up, coldest last."""

    @property
    def due_at(self) -> float:
        return self.steps[-1][0] if self.steps else math.inf

    def use_up(self, num_bytes: int) -> None:
        while self.steps and num_bytes > 0:
            due_at, size = self.steps.pop()
            if size > num_bytes:
                self.steps.append((due_at, size - num_bytes))
            num_bytes -= size


class Spills:
    """A `TieredStore` has one, as its `spills`."""

    def __init__(
        self, tiers: Sequence[Tier], policy: EvictionPolicy, clock: Callable[[], float]
    ) -> None:
        self._tiers = tiers
        self._last = tiers[-1]
        self._policy = policy
        self._clock = clock
        self._num_told = 0
        self._turnover_s = self._recent_s = self._recent_bytes = 0.0
        self._timed = (clock(), 0)
        self._rooms: dict[bytes, _PeerRoom] = {}
        self._pulled_at: OrderedDict[bytes, float] = OrderedDict()

    def gossip(self, span_s: float) -> Gossip:
        now = self._clock()
        room = self._room_bytes() - self._headroom_bytes()
        self._time_turnover(now)
        self._num_told += 1
        return Gossip(
            number=self._num_told,
            room_bytes=max(0, room),
            cold=tuple(self._cold_steps(max(0, -room), now)),
            recent_saves=self._policy.recent_saves(span_s),
        )

    def hear(self, latest: Mapping[bytes, Gossip]) -> None:
        """Takes, by incarnation, the latest gossip of each neighbour that accepts spills."""
        now, rooms, saves = self._clock(), {}, []
        for peer, gossip in latest.items():
            room = self._rooms.get(peer)
            if room is None or room.number != gossip.number:  # or what was sent since is forgotten
                steps = [(now + priority, size) for priority, size in reversed(gossip.cold)]
                free = [(-math.inf, gossip.room_bytes)] if gossip.room_bytes else []
                room = _PeerRoom(gossip.number, steps + free)
                saves.append(gossip.recent_saves)
            rooms[peer] = room
        self._rooms = rooms
        self._policy.hear(saves)

    def has_free_peer(self) -> bool:
        """True if some peer could accept a spill without losing a page."""
        return self.most_free_bytes() > 0

    def most_free_bytes(self) -> int:
        """Returns the most that one peer could accept without losing a page."""
        free = (room.steps[-1][1] for room in self._rooms.values() if room.due_at == -math.inf)
        return max(free, default=0)

    def plan(self, wanted_bytes: int = 0) -> Spill | None:
        """Returns the next batch to spill. It uses up the peer's room, so a loop over it ends.

        `wanted_bytes` is what waiting writers lack. They have outrun the headroom, so the batch
        then makes the largest one.
        """
        lacking = self._headroom_bytes() - self._room_bytes()
        if wanted_bytes:
            lacking = max(wanted_bytes, self._last.capacity_bytes // 4 - self._room_bytes())
        if lacking <= 0 or not self._rooms:
            return None
        peer, room = min(self._rooms.items(), key=lambda item: item[1].due_at)
        batch, batch_bytes = [], 0
        for page in islice(_last_copies(self._last), _MAX_PAGES):
            if lacking <= 0 or batch_bytes >= _BATCH_BYTES:
                break
            size = page.size
            lacking -= size
            if page.due_at > room.due_at + _MIN_GAIN * self._turnover_s:
                room.use_up(size)
                batch.append(page)
                batch_bytes += size
        return self._spill(peer, batch[::-1]) if batch else None

    def plan_drain(self, pages: list[Page]) -> Iterator[Spill]:
        """Yields those that are not spare, in order, each batch for the peer that loses least. The
        store may change between batches."""
        rooms, start = self._rooms, 0
        sent = dict.fromkeys(rooms, 0)
        while start < len(pages) and rooms:
            peer = min(sent, key=lambda each: (rooms[each].due_at, sent[each]))
            room, batch, batch_bytes = rooms[peer], [], 0
            due_at = room.due_at
            for page in pages[start : start + _BATCH_PAGES]:
                if batch_bytes >= _BATCH_BYTES or room.due_at != due_at:
                    break
                start += 1
                if not page.is_spare:
                    batch.append(page)
                    room.use_up(page.size)
                    batch_bytes += page.size
            sent[peer] += batch_bytes
            yield self._spill(peer, batch)

    def plan_for(
        self, peer: bytes, keys: Sequence[bytes], min_priority: float = -math.inf
    ) -> list[Spill]:
        """Returns batches that hand the peer those of these pages that are here."""
        copies = zip(*(tier.find(keys) for tier in self._tiers), strict=True)
        pages = list(filter(None, (next(filter(None, each), None) for each in copies)))
        largest = max((page.size for page in pages), default=1)
        step = max(_BATCH_BYTES // largest, 1)
        starts = range(0, len(pages), step)
        return [self._spill(peer, pages[at : at + step], min_priority) for at in starts]

    def unleased_slices(self) -> Iterator[tuple[int, list[Page]]]:
        """Yields a tier's number and some of its pages, until it has given the highest unleased
        copy of each that is not void. The store may change between slices."""
        for tier in self._tiers:
            for pages in tier.pages.slices():
                readable = tier.find([page.key for page in pages])
                pages = [page for page in readable if page and not page.num_leases]
                for higher in self._tiers[: tier.number]:
                    copies = zip(pages, higher.find([page.key for page in pages]), strict=True)
                    pages = [page for page, copy in copies if not copy or copy.num_leases]
                yield tier.number, pages

    def leased_bytes(self) -> int:
        return sum(tier.allocator.used_bytes - tier.unleased_bytes for tier in self._tiers)

    def mark_spare(self, keys: Sequence[bytes], is_spare: bool = True) -> None:
        """A peer now keeps these, so they go first. Saving or receiving one again undoes it."""
        for tier in self._tiers:
            tier.mark_spare(keys, is_spare)

    def kept_by_peer(self, keys: Sequence[bytes]) -> None:
        """A peer pulled and stored these, so they are spare in the last tier, unless they are hot.

        A prefix is hot if it is pulled from here twice in ten seconds. Both shards then keep it.
        A higher tier's copy is offloaded as any other, since reading it there beats a pull.
        """
        if not keys:
            return
        now = self._clock()
        is_hot = now - self._pulled_at.pop(keys[0], -math.inf) < _HOT_S
        self._pulled_at[keys[0]] = now
        if len(self._pulled_at) > _MAX_PULLED_PREFIXES:
            self._pulled_at.popitem(last=False)
        self._last.mark_spare(keys, not is_hot)

    def _spill(self, peer: bytes, pages: list[Page], min_priority: float = -math.inf) -> Spill:
        """Pages of a higher tier shed their penalties, since they land among pages with none."""
        now, in_last, lift_s = self._clock(), self._last.pages.get, self._policy.max_penalty_s
        due = (p.due_at if in_last(p.key) is p else min(p.due_at + lift_s, now) for p in pages)
        return Spill(
            peer=peer,
            keys=[page.key for page in pages],
            origins=[page.origin for page in pages],
            priorities=[max(due_at - now, min_priority) for due_at in due],
        )

    def _cold_steps(self, headroom_bytes: int, now: float) -> Iterator[tuple[float, int]]:
        """Covers a quarter of the tier. Sizes go by the mean page, which saves a look at each."""
        capacity_pages = _capacity_pages(self._last)
        page_bytes = self._last.capacity_bytes // capacity_pages
        if self._last.spare_bytes - self._headroom_bytes() > _MAX_SPARE_PAGES * page_bytes:
            return
        step_pages = max(1, min(capacity_pages // 4, _MAX_PAGES) // _STEPS)
        num_pages, num_steps = -min(headroom_bytes // page_bytes, _MAX_PAGES), 0
        for run in self._last.cold_runs():
            num_pages += 0 if run[0].is_spare else len(run)
            if num_pages >= step_pages:
                yield run[0].due_at - now, num_pages * page_bytes
                num_steps, num_pages = num_steps + num_pages // step_pages, 0
                if num_steps >= _STEPS:
                    return

    def _time_turnover(self, now: float) -> None:
        (then, saved_then), self._timed = self._timed, (now, self._last.saved_bytes)
        saved = self._last.saved_bytes - saved_then
        fade = math.exp(-saved / self._last.capacity_bytes)
        self._recent_s = self._recent_s * fade + now - then
        self._recent_bytes = self._recent_bytes * fade + saved
        if self._recent_bytes:
            self._turnover_s = self._recent_s * self._last.capacity_bytes / self._recent_bytes

    def _room_bytes(self) -> int:
        return self._last.allocator.free_bytes + self._last.spare_bytes

    def _headroom_bytes(self) -> int:
        return min(self._last.peak_save_bytes, self._last.capacity_bytes // 4)


def _last_copies(tier: Tier) -> Iterator[Page]:
    return chain.from_iterable(run for run in tier.cold_runs() if not run[0].is_spare)


def _capacity_pages(tier: Tier) -> int:
    if tier.pages:
        return tier.capacity_bytes * len(tier.pages) // tier.allocator.used_bytes
    return tier.capacity_bytes // (tier.allocator.first_page_bytes or tier.capacity_bytes)
