"""Decides when a slab has seen every invalidation, and so may be served.

An invalidation returns once some slab has recorded it. Ray and Redis may both be lost, so only the
slabs can say later what happened. Each therefore keeps the latest *roll* that it was on, which
names the slabs that could record without it. A returning slab is admitted once the supervisor has
merged the ledgers of all who are on the last rolls that follow from its own.

    rolls     1: A B C      2: A B      3: A B D       C left, and then D joined
    C returns to a running deployment                  admitted at once
    after a full stop, A, B and D return               admitted: C cannot know more than they do
    after a full stop, A, B and C return               all three wait for D
"""

import os
import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.invalidation import Selector

ID_BYTES = 8


@dataclass(frozen=True)
class Roll:
    history: dict[bytes, int] = field(default_factory=dict)
    """For each life of a supervisor, how many of its rolls led up to this one. It is empty for a
    new slab. One number would not do, since slabs that miss a roll can go on without the rest."""
    members: frozenset[bytes] = frozenset()

    def follows(self, other: "Roll") -> bool:
        """True if it is that roll, or was made with knowledge of it."""
        return all(self.history.get(author, 0) >= count for author, count in other.history.items())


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
        self._num_invalidations = 0
        self._ledger = Ledger()
        self._roll = Roll()
        self._heard: dict[bytes, Roll] = {}
        self._reports: dict[str, SlabReport] = {}

    def announce(self, selector: Selector) -> Ledger:
        """Returns the entry for the slabs to record. Notices also carry it from now on.

        Call it only once every shard has dropped the pages. An entry does not void what a slab
        writes after learning it, so none may still be in memory.
        """
        with self._lock:
            self._num_invalidations += 1
            self._ledger.merge(news := Ledger.of(self._author, self._num_invalidations, selector))
            return news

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
                has_roll = each.is_admitted and each.roll == self._roll
                notices[name] = Notice(
                    opening=each.opening,
                    ledger=None if each.counts == counts else ledger,
                    roll=self._roll if name in ready and not has_roll else None,
                    awaited=awaited[name],
                )
            return notices

    def _awaited(self, report: SlabReport) -> frozenset[bytes]:
        if report.is_admitted or not report.roll.history:
            return frozenset()
        last: list[Roll] = []
        for roll in (self._roll, *self._heard.values()):
            if roll.follows(report.roll) and not any(each.follows(roll) for each in last):
                last = [*(each for each in last if not roll.follows(each)), roll]
        named = frozenset[bytes]().union(*(each.members for each in last))
        return named.difference(self._heard)

    def _update_roll(self, joining: list[Roll]) -> None:
        """A slab that is not admitted is a member too, since it records invalidations."""
        if not joining:
            return
        members = frozenset(each.slab for each in self._reports.values())
        history = dict(self._roll.history)
        for roll in (each for each in joining if each != self._roll):
            history |= {a: n for a, n in roll.history.items() if n > history.get(a, 0)}
        # A roll that still fits is kept, so that a mere restart adds nothing to the history.
        if Roll(history, members) not in (self._roll, *joining):
            history[self._author] = history.get(self._author, 0) + 1
        self._roll = Roll(history, members)
