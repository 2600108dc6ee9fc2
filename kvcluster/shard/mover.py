"""The only way that a shard copies pages into its tiers: reserve, copy, validate, commit.

Pulls, spills, drains, offloads and prefetches differ only in their source and their reservation.
"""

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from kvcluster.copy.between import copy_between
from kvcluster.errors import DeviceStuckError, TransferError
from kvcluster.memory.medium import Medium, Slots
from kvcluster.shard.contents import Contents
from kvcluster.shard.media import Media
from kvcluster.store.leases import LeaseId
from kvcluster.store.records import Location, Reservation
from kvcluster.store.tiered_store import TieredStore
from kvcluster.transport.interface import MAX_RANGE_PAGES

Kind = TypeVar("Kind", bound=Hashable)


class Path(NamedTuple):
    """How pages will travel. The first fields are those of a `Transport`."""

    name: str
    range_bytes: int
    concurrency: int
    alignment: int = 1
    """A page counts as the next multiple of this."""

    def cut(self, positions: list[int], page_bytes: int, room: float = math.inf) -> list[list[int]]:
        """Returns ranges that suit it, each of which fits so much room."""
        aligned = -(-page_bytes // self.alignment) * self.alignment
        step = max(int(min(self.range_bytes / aligned, room / page_bytes, MAX_RANGE_PAGES)), 1)
        return [positions[start : start + step] for start in range(0, len(positions), step)]


class Source(Protocol):
    """Pages that somebody keeps in place for us. They go by their positions in `keys`."""

    keys: list[bytes]

    def tier_of(self, position: int) -> int | None:
        """Returns None for a page that the source lacks."""

    def path(self, tier: int, destination: Medium) -> Path: ...

    def read(self, positions: list[int], destination: Slots, deadline: float) -> str:
        """Copies pages of one tier and validates them, or raises `TransferError`. Returns the name
        of the path that it took."""


class OwnPages:
    """A `Source` in this shard's own tiers."""

    def __init__(
        self,
        media: Media,
        keys: list[bytes],
        locations: Sequence[Location],
        is_valid: Callable[[], bool],
    ) -> None:
        self.keys = keys
        self._media = media
        self._locations = locations
        self._is_valid = is_valid

    def tier_of(self, position: int) -> int:
        return self._locations[position].tier

    def path(self, tier: int, destination: Medium) -> Path:
        return Path("host", 256 << 20, 1)

    def read(self, positions: list[int], destination: Slots, deadline: float) -> str:
        offsets = [self._locations[position].offset for position in positions]
        medium = self._media[self.tier_of(positions[0])]
        copy_between(Slots(medium, offsets, destination.page_bytes), destination)
        if not self._is_valid():
            raise TransferError("the pages went during the copy", "lease")
        return "host"


@dataclass(frozen=True)
class Moved:
    positions: list[int]
    """The source's pages that were read."""
    keys: list[bytes] = field(default_factory=list)
    """Their keys, or none if an invalidation kept them from being stored."""
    bytes_by_path: Counter[str] = field(default_factory=Counter)


class Mover:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._owner = os.urandom(8)
        self._numbers = itertools.count()

    def new_lease(self) -> LeaseId:
        return LeaseId(self._owner, next(self._numbers))

    @contextmanager
    def move(
        self,
        source: Source,
        positions: Sequence[int],
        reserve: Callable[[TieredStore, LeaseId, Container[int]], Reservation],
        deadline: float,
    ) -> Iterator[Moved]:
        """Copies those of the source's pages for which `reserve` makes room. They then stay leased
        for the block. If a copy raises, nothing is stored.

        `reserve` runs under the lock, for the keys at `positions`.
        """
        contents, lease_id, is_stuck = self._contents, self.new_lease(), False
        reservation = contents.reserve(lambda store, protected: reserve(store, lease_id, protected))
        places = {positions[at]: location for at, location in reservation.locations.items()}
        try:
            try:
                copied = self._copy(source, places, reservation.sizes, deadline)
            except DeviceStuckError:
                is_stuck = True  # the slots stay reserved for good: the device may yet write them
                raise
            with contents as store:
                is_stored = store.commit(lease_id)
            keys = [source.keys[position] for position in places]
            yield Moved(list(places), keys, copied) if is_stored else Moved(list(places))
        finally:
            if not is_stuck:
                with contents as store:
                    store.release(lease_id)

    def _copy(
        self, source: Source, places: dict[int, Location], sizes: Sequence[int], deadline: float
    ) -> Counter[str]:
        contents, ranges, concurrency = self._contents, [], 1
        kinds = zip(map(source.tier_of, places), (at.tier for at in places.values()), sizes)  # noqa: B905
        for (tier, target, size), positions in grouped(places, kinds).items():
            medium = contents.media[target]
            path = source.path(tier or 0, medium)
            concurrency = max(concurrency, path.concurrency)
            for some in path.cut(positions, size):
                ranges.append((some, Slots(medium, [places[at].offset for at in some], size)))
        return _read_all(source, ranges, min(concurrency, len(ranges)), deadline)


def grouped(positions: Iterable[int], kinds: Iterable[Kind]) -> dict[Kind, list[int]]:
    groups: defaultdict[Kind, list[int]] = defaultdict(list)
    for position, kind in zip(positions, kinds, strict=True):
        groups[kind].append(position)
    return groups


def _read_all(
    source: Source, ranges: list[tuple[list[int], Slots]], num_threads: int, deadline: float
) -> Counter[str]:
    """Returns or raises only when every thread has stopped writing."""
    waiting, failures = iter(ranges), list[BaseException]()
    done: list[tuple[str, int]] = []

    def work() -> None:
        try:
            while not failures and (next_range := next(waiting, None)):
                done.append((source.read(*next_range, deadline), next_range[1].num_bytes))
        except BaseException as error:
            failures.append(error)

    with ThreadPoolExecutor(max(num_threads, 1), "kvcluster-move") as threads:
        for _ in range(num_threads - 1):
            threads.submit(work)
        work()
    if failures:
        raise next((each for each in failures if isinstance(each, DeviceStuckError)), failures[0])
    return sum((Counter({name: num_bytes}) for name, num_bytes in done), Counter[str]())
