"""Makes the shards' stores act as one cache. It moves no bytes and takes no lock.

    coldest first    free  s s s  c c | c c c c c c | . . . . . .     s: spare   c: last copy
                     |-- headroom ----|-- offered --|

The headroom is what this shard's next saves will take, so the last copies in it are spilled, if
a peer offers room or colder pages. A shard with no engine has none, and only receives.

A shard has one `Spills`, and calls it under the store's lock:

    each heartbeat   get a `report` from those that `whom_to_ask` names, and pass every peer's
                     latest to `hear`
    after a save     while `spill := plan()`, have `spill.peer` fetch it:
      the peer         reserve(lease, spill.keys, origins, worths=spill.worths), copy, commit,
                       and answer with `has(spill.keys)`
      this shard       `store.mark_spare(the keys that the peer has)`
    after a pull     the *owner* calls `lent(keys that the puller stored)`

A pull makes the owner's copy the spare one, not the puller's. The puller is about to save the
prefix's new tail, and would otherwise evict the prefix from under it.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from kvcluster.store.records import Origin, Page
from kvcluster.store.store import Store

_MAX_PAGES = 4096  # bounds a scan, which holds the shard's lock
_BATCH_BYTES = 256 << 20
_STEPS = 8
_MIN_GAIN = 0.5
"""A page is spilled only to live longer by this share of the time that its shard takes to refill.
It is held twice until it is evicted, so among equally busy shards spilling would lose hits."""
_HOT_S = 10.0
_MAX_LENT = 1024
_PEERS_PER_BEAT = 8
_NEWS_ROUNDS = 5  # so that a peer may miss some


def whom_to_ask(own: bytes, shards: Collection[bytes], beat: int) -> list[bytes]:
    """A few of the others, in turn, so that a shard's traffic does not grow with the cluster.

    Each starts after its own place in one order, which spreads the questions evenly too.
    """
    peers = sorted((each for each in shards if each != own), key=lambda each: (each < own, each))
    count = min(len(peers), _PEERS_PER_BEAT)
    return [peers[(beat * count + n) % len(peers)] for n in range(count)]


def news_span_s(num_shards: int, heartbeat_s: float) -> float:
    """How far back a report's news must reach, for peers that ask in turn."""
    beats_per_round = max(1, math.ceil((num_shards - 1) / _PEERS_PER_BEAT))
    return _NEWS_ROUNDS * beats_per_round * max(heartbeat_s, 1.0)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a shard tells its peers. It is plain data for msgspec."""

    number: int
    capacity_pages: int
    room_bytes: int
    """Free or spare, beyond its headroom."""
    cold: tuple[tuple[float, int], ...]
    """The last copies that it would give up next, coldest first: (highest worth, bytes)."""
    news: bytes


@dataclass(frozen=True, kw_only=True)
class Spill:
    peer: bytes
    keys: list[bytes]
    """Warmest first, so prefixes before their tails. They may be of several chains."""
    origins: list[Origin]
    worths: list[float]


@dataclass
class _Offer:
    number: int
    steps: list[tuple[float, int]]
    """(due time, bytes) of what the peer would give up, coldest last."""

    @property
    def due_at(self) -> float:
        return self.steps[-1][0] if self.steps else math.inf

    def take(self, num_bytes: int) -> None:
        while self.steps and num_bytes > 0:
            due_at, size = self.steps.pop()
            if size > num_bytes:
                self.steps.append((due_at, size - num_bytes))
            num_bytes -= size


class Spills:
    def __init__(
        self, store: Store, clock: Callable[[], float], batch_bytes: int = _BATCH_BYTES
    ) -> None:
        self._store = store
        self._clock = clock
        self._batch_bytes = batch_bytes
        geometry = store.allocator.geometry
        self._capacity_bytes = geometry.total_bytes - geometry.floor_bytes
        self._num_reports = 0
        self._turnover_s = self._recent_s = self._recent_bytes = 0.0
        self._timed = (clock(), store.saved_bytes)
        self._offers: dict[bytes, _Offer] = {}
        self._lent_at: OrderedDict[bytes, float] = OrderedDict()

    def report(self, news: bytes = b"") -> Report:
        now = self._clock()
        room = self._room_bytes() - self._headroom_bytes()
        self._time_turnover(now)
        self._num_reports += 1
        return Report(
            number=self._num_reports,
            capacity_pages=self._capacity_pages(),
            room_bytes=max(0, room),
            cold=tuple(self._cold_steps(max(0, -room), now)),
            news=news,
        )

    def hear(self, reports: Mapping[bytes, Report]) -> None:
        """By incarnation, the latest report of every other shard that takes spills.

        Call it also when there is no peer: the policy learns its capacity here.
        """
        now, offers, news = self._clock(), {}, []
        for peer, report in reports.items():
            offer = self._offers.get(peer)
            if offer is None or offer.number != report.number:  # or what was sent since is lost
                steps = [(now + worth, size) for worth, size in reversed(report.cold)]
                room = [(-math.inf, report.room_bytes)] if report.room_bytes else []
                offer = _Offer(report.number, steps + room)
                news.append(report.news)
            offers[peer] = offer
        self._offers = offers
        theirs = sum(report.capacity_pages for report in reports.values())
        self._store.policy.hear(news, theirs + self._capacity_pages())

    def plan(self) -> Spill | None:
        """The next batch to spill. It uses up the peer's offer, so a loop over it ends."""
        lacking = self._headroom_bytes() - self._room_bytes()
        if lacking <= 0 or not self._offers:
            return None
        peer, offer = min(self._offers.items(), key=lambda item: item[1].due_at)
        batch, batch_bytes = [], 0
        for page in islice(self._last_copies(), _MAX_PAGES):
            if lacking <= 0 or batch_bytes >= self._batch_bytes:
                break
            size = self._store.page_bytes(page.key)
            lacking -= size
            if page.due_at > offer.due_at + _MIN_GAIN * self._turnover_s:
                offer.take(size)
                batch.append(page)
                batch_bytes += size
        return self._spill(peer, batch[::-1]) if batch else None

    def plan_drain(self) -> list[Spill]:
        """Every unleased last copy, warmest first, each batch for the peer that loses least."""
        pages = list(self._last_copies())
        spills: list[Spill] = []
        sent = dict.fromkeys(self._offers, 0)
        while pages and self._offers:
            peer = min(sent, key=lambda each: (self._offers[each].due_at, sent[each]))
            offer, batch, batch_bytes = self._offers[peer], [], 0
            due_at = offer.due_at
            while pages and batch_bytes < self._batch_bytes and offer.due_at == due_at:
                batch.append(pages.pop())
                size = self._store.page_bytes(batch[-1].key)
                offer.take(size)
                batch_bytes += size
            sent[peer] += batch_bytes
            spills.append(self._spill(peer, batch))
        return spills

    def lent(self, keys: Sequence[bytes]) -> None:
        """A peer pulled and stored these, so they are spare here, unless they are hot.

        A prefix is hot if it is pulled from here twice in ten seconds. Both shards then keep it.
        """
        if not keys:
            return
        now = self._clock()
        is_hot = now - self._lent_at.pop(keys[0], -math.inf) < _HOT_S
        self._lent_at[keys[0]] = now
        if len(self._lent_at) > _MAX_LENT:
            self._lent_at.popitem(last=False)
        self._store.mark_spare(keys, not is_hot)

    def _spill(self, peer: bytes, pages: list[Page]) -> Spill:
        now = self._clock()
        return Spill(
            peer=peer,
            keys=[page.key for page in pages],
            origins=[page.origin for page in pages],
            worths=[page.due_at - now for page in pages],
        )

    def _last_copies(self) -> Iterator[Page]:
        return chain.from_iterable(run for run in self._store.by_coldness() if not run[0].is_spare)

    def _cold_steps(self, headroom_bytes: int, now: float) -> Iterator[tuple[float, int]]:
        """A quarter of the store. Sizes are by the mean page, which spares a look at each."""
        page_bytes = self._capacity_bytes // self._capacity_pages()
        step_pages = max(1, min(self._capacity_pages() // 4, _MAX_PAGES) // _STEPS)
        num_pages, num_steps = -min(headroom_bytes // page_bytes, _MAX_PAGES), 0
        for run in self._store.by_coldness():
            num_pages += 0 if run[0].is_spare else len(run)
            if num_pages >= step_pages:
                yield run[0].due_at - now, num_pages * page_bytes
                num_steps, num_pages = num_steps + num_pages // step_pages, 0
                if num_steps >= _STEPS:
                    return

    def _time_turnover(self, now: float) -> None:
        (then, saved_then), self._timed = self._timed, (now, self._store.saved_bytes)
        saved = self._store.saved_bytes - saved_then
        fade = math.exp(-saved / self._capacity_bytes)
        self._recent_s = self._recent_s * fade + now - then
        self._recent_bytes = self._recent_bytes * fade + saved
        if self._recent_bytes:
            self._turnover_s = self._recent_s * self._capacity_bytes / self._recent_bytes

    def _room_bytes(self) -> int:
        return self._capacity_bytes - self._store.allocator.used_bytes + self._store.spare_bytes

    def _headroom_bytes(self) -> int:
        return min(self._store.peak_save_bytes, self._capacity_bytes // 4)

    def _capacity_pages(self) -> int:
        store = self._store
        if len(store):
            return self._capacity_bytes * len(store) // store.allocator.used_bytes
        return self._capacity_bytes // store.allocator.geometry.bands[0].page_bytes
