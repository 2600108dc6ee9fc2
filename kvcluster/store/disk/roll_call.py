"""Decides when a slab has seen every invalidation, and so may be served.

An invalidation returns once some slab has recorded it. Ray and Redis may both be lost, so only the
slabs can say later what happened. Each therefore keeps the latest *roll* that it was on, which
names the slabs that could record without it. A returning slab is admitted once the supervisor has
merged the ledgers of all who are on the newest roll of its lineage.

    rolls     1: A B C      2: A B      3: A B D       C left, and then D joined
    C returns to a running deployment                  admitted at once
    after a full stop, A, B and D return               admitted: C cannot know more than they do
    after a full stop, A, B and C return               all three wait for D
"""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.invalidation import Selector

ID_BYTES = 8


@dataclass(frozen=True)
class Roll:
    lineages: frozenset[bytes] = frozenset()
    """Rolls that share one are of the same history. A new slab has none."""
    term: int = 0
    members: frozenset[bytes] = frozenset()


@dataclass(frozen=True, kw_only=True)
class SlabReport:
    slab: bytes
    opening: bytes
    """Random for each time that a slab is opened, so that no notice reaches a later life."""
    roll: Roll
    is_admitted: bool
    counts: dict[bytes, int]
    ledger: Ledger | None
    """Left out of the answer to a notice, whose sender has heard it."""


@dataclass(frozen=True, kw_only=True)
class Notice:
    """The supervisor's answer to a report."""

    opening: bytes
    ledger: Ledger | None = None
    """Left out if the slab has all of it."""
    roll: Roll | None = None
    """A slab is admitted with its first one."""
    awaited: frozenset[bytes] = frozenset()
    """The slabs without which it cannot be."""


class RollCall:
    """One life of a supervisor has one. Safe from many threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._author = os.urandom(ID_BYTES)
        self._num_begun = self._num_running = 0
        self._ledger = Ledger()
        self._roll = Roll()
        self._heard: dict[bytes, Roll] = {}
        self._reports: dict[str, SlabReport] = {}

    @contextlib.contextmanager
    def invalidating(self, selector: Selector) -> Iterator[Ledger]:
        """Gives the one new entry, for the block to have the slabs record."""
        with self._lock:
            self._num_begun += 1
            self._num_running += 1
            self._ledger.merge(news := Ledger.of(self._author, self._num_begun, selector))
        try:
            yield news
        finally:
            with self._lock:
                self._num_running -= 1

    def hear(self, shard: str, report: SlabReport) -> None:
        with self._lock:
            if report.ledger:
                self._ledger.merge(report.ledger)
            self._heard[report.slab], self._reports[shard] = report.roll, report

    def notices(self, placed: Collection[str], *, admits: bool) -> dict[str, Notice]:
        """Returns one for each of these shards that has reported. The rest leave the roll.

        Without `admits`, more reports are expected soon, which may yet have news for a slab.
        """
        with self._lock:
            self._reports = {name: r for name, r in self._reports.items() if name in placed}
            awaited = {name: self._awaited(each) for name, each in self._reports.items()}
            ready = {
                name: each for name, each in self._reports.items() if admits and not awaited[name]
            }
            self._update_roll([each.roll for each in ready.values()])
            counts, ledger, notices = self._ledger.counts(), self._ledger.copy(), {}
            for name, each in self._reports.items():
                # An invalidation counts what it drops, so its entry must not overtake it.
                is_told = each.counts == counts or (each.is_admitted and self._num_running)
                has_roll = each.is_admitted and each.roll == self._roll
                notices[name] = Notice(
                    opening=each.opening,
                    ledger=None if is_told else ledger,
                    roll=self._roll if name in ready and not has_roll else None,
                    awaited=awaited[name],
                )
            return notices

    def _awaited(self, report: SlabReport) -> frozenset[bytes]:
        if report.is_admitted or not report.roll.lineages:
            return frozenset()
        rolls = (self._roll, *self._heard.values())
        related = [each for each in rolls if each.lineages & report.roll.lineages]
        newest = max(each.term for each in related)
        named = frozenset[bytes]().union(*(e.members for e in related if e.term == newest))
        return named.difference(self._heard)

    def _update_roll(self, joining: list[Roll]) -> None:
        """A slab that is not admitted is a member too, since it records invalidations."""
        if not joining:
            return
        own, members = self._roll, frozenset(each.slab for each in self._reports.values())
        lineages = own.lineages.union(*(each.lineages for each in joining))
        term = max(each.term for each in (own, *joining))
        if Roll(lineages, term, members) != own:
            self._roll = Roll(lineages or frozenset([self._author]), term + 1, members)
