"""Decides a chain's longest hit, and where each of its pages comes from. It does no I/O.

The index only suggests a hit. The caller asks for the `next_step`, carries it out, and reports how
it went. The hit rule runs again on every answer, until each page of the hit is here or secured.

    see_here ──► add_holder ──► next_step ──► None: the hit is final
        ▲                          │
        └── answered, or failed ◄──┴── Confirm or Fetch

Loads, an engine's lookup, prefetches and `replay` all run this one plan.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster.pool.parts import Tail
from kvcluster.store.hits import longest_hit, needed, shared_prefix
from kvcluster.store.records import Location, Range

PageNumbers = NDArray[np.intp]
"""Ascending. A page's number is its block times the number of slices, plus its slice's number."""
_Table = NDArray[np.bool_]
"""By block and slice."""


class Confirm(NamedTuple):
    """Ask the holder whether it has these pages, which are other ranks'."""

    holder: bytes
    pages: PageNumbers


class Fetch(NamedTuple):
    """Have the holder lease these pages, which are this rank's own."""

    holder: bytes
    pages: PageNumbers


Step = Confirm | Fetch
Chooser = Callable[[Mapping[bytes, int]], bytes]
"""Picks a holder, given how many of the wanted pages the index lists for each."""


class LoadPlan:
    def __init__(self, keys: list[bytes], tails: Sequence[Tail], num_own: int) -> None:
        """`keys` has every page's, by number. `tails` has each slice's, as in the hit rule. The
        first `num_own` slices are to be loaded, and the others only have to exist."""
        self.keys = keys
        self._tails = tails
        self._num_own = num_own
        self._num_blocks = len(keys) // len(tails)
        self._listed: dict[bytes, _Table] = {}
        self._here, self._secured = self._new_table(), self._new_table()

    def keys_of(self, pages: PageNumbers) -> list[bytes]:
        return list(map(self.keys.__getitem__, pages.tolist()))

    def blocks_and_slices(self, pages: PageNumbers) -> tuple[PageNumbers, PageNumbers]:
        return np.divmod(pages, len(self._tails))

    def see_here(self, present: Sequence[bool]) -> None:
        """Takes, for each of `keys`, whether this shard has it now."""
        self._here = np.frombuffer(bytearray(present), bool).reshape(self._here.shape)

    def blocks_to_probe(self) -> range:
        """Returns the blocks to ask the index about, which are none if all of the hit is here."""
        if self.hit() == self._num_blocks:
            return range(0)
        return range(int(self._here.all(axis=1).argmin()), self._num_blocks)

    def add_holder(self, holder: bytes, blocks: list[int] | slice, slice_number: int) -> None:
        if holder not in self._listed:
            self._listed[holder] = self._new_table()
        self._listed[holder][blocks, slice_number] = True

    def has_holders(self) -> bool:
        return any(listed.any() for listed in self._listed.values())

    def keep_to(self, holders: Set[bytes]) -> None:
        """Forgets every other holder. Pages that are already secured stay so."""
        self._listed = {each: table for each, table in self._listed.items() if each in holders}

    def hit(self, among: Set[bytes] | None = None) -> int:
        """Returns the hit in blocks, if all that is listed is true, or all for these holders."""
        return longest_hit(self._available(among).T.tolist(), self._tails, self._num_blocks)

    def shared_blocks(self) -> int:
        """Returns how far earlier prompts went along with this one, with or without a state."""
        if None not in self._tails:
            return 0
        return shared_prefix(self._available().T.tolist(), self._tails, self._num_blocks)

    def own_pages(self, boundary: int) -> PageNumbers:
        """Returns what this rank must load for a hit of that length."""
        return self._needed(boundary, range(self._num_own))

    def not_here(self, pages: PageNumbers) -> PageNumbers:
        return pages[~self._here.take(pages)]

    def share_in(self, shards: Set[bytes], boundary: int) -> float:
        """Returns the share of that hit's pages, for all ranks, that is here or in these shards."""
        pages = self._needed(boundary, range(len(self._tails)))
        listed = (table for holder, table in self._listed.items() if holder in shards)
        is_near = reduce(np.logical_or, listed, self._here).take(pages)
        return int(is_near.sum()) / (len(pages) or 1)

    def beyond(self, boundary: int, shards: Set[bytes]) -> dict[frozenset[bytes], PageNumbers]:
        """Returns what any rank needs for that hit and none of these shards has, by its holders."""
        pages = self._needed(boundary, range(len(self._tails)))
        groups = {frozenset[bytes](): pages[~self._available(shards).take(pages)]}
        for holder, listed in self._listed.items():
            groups = {
                key: part
                for holders, some in groups.items()
                for key, part in (
                    (holders | {holder}, some[listed.take(some)]),
                    (holders, some[~listed.take(some)]),
                )
                if len(part)
            }
        return groups

    def next_step(self, boundary: int, choose: Chooser) -> Step | None:
        """Returns what is still to be asked for a hit of `boundary` blocks, which must be `hit()`.

        Other ranks' pages come first, since there is no point in fetching past their end.
        """
        others, own = range(self._num_own, len(self._tails)), range(self._num_own)
        for kind, slices in ((Confirm, others), (Fetch, own)):
            pages = self._needed(boundary, slices)
            pages = pages[~(self._here | self._secured).take(pages)]
            if offers := {
                holder: pages[listed.take(pages)]
                for holder, listed in self._listed.items()
                if listed.take(pages[:1]).any()
            }:
                holder = choose({each: len(some) for each, some in offers.items()})
                return kind(holder, offers[holder])
        return None

    def answered(self, step: Step, secured: Sequence[bool] | NDArray[np.bool_]) -> None:
        """Takes, for each of the step's pages, whether the holder has confirmed it or keeps it
        leased. The holder is not asked again for the rest, which it lacks or has now sent."""
        is_secured = np.array(secured, bool)
        self._secured.put(step.pages[is_secured], True)
        self._listed[step.holder].put(step.pages[~is_secured], False)

    def failed(self, holder: bytes) -> None:
        """The holder is not asked again."""
        self._listed.pop(holder, None)

    def lost(self, pages: PageNumbers) -> None:
        """The lease on these has ended before they were read, so they must be fetched again."""
        self._secured.put(pages, False)

    def _needed(self, boundary: int, slices: range) -> PageNumbers:
        table = self._new_table()
        for number in slices:
            table[needed(self._tails[number], boundary).start : boundary, number] = True
        return np.flatnonzero(table)

    def _new_table(self) -> _Table:
        return np.zeros((self._num_blocks, len(self._tails)), bool)

    def _available(self, among: Set[bytes] | None = None) -> _Table:
        available = self._here | self._secured
        for holder, listed in self._listed.items():
            if among is None or holder in among:
                available |= listed
        return available


def ranges_of(pages: PageNumbers, num_slices: int, locations: Sequence[Location]) -> list[Range]:
    """Groups pages, each with its location, by tier and slice."""
    tiers, offsets = np.fromiter(chain.from_iterable(locations), np.int64).reshape(-1, 2).T
    blocks, slices = np.divmod(pages, num_slices)
    groups = tiers * num_slices + slices
    ranges = []
    for group in np.unique(groups).tolist():
        (tier, number), chosen = divmod(group, num_slices), groups == group
        ranges.append(Range(tier, number, blocks[chosen].tolist(), offsets[chosen].tolist()))
    return ranges
