"""Reads an index through a copy of its membership, which it keeps up from the changes alone."""

import math
from collections.abc import Callable, Iterable, Sequence

from kvcluster.index.crowds import Crowds
from kvcluster.index.members import Members
from kvcluster.index.opening import Index
from kvcluster.index.probing import probe
from kvcluster.index.spans import HolderRun, Span
from kvcluster.protocol.records import ShardRecord

Watch = Callable[[Members], Iterable[ShardRecord]]
"""Picks the shards whose stats are wanted."""


def every_shard(members: Members) -> Iterable[ShardRecord]:
    return members.shards.values()


def beside(incarnation: bytes) -> Watch:
    """Picks the shards that serve a worker together with that one."""

    def watch(members: Members) -> Iterable[ShardRecord]:
        ranks = members.shards[incarnation].ranks if incarnation in members.shards else ()
        workers = filter(None, (members.workers.get(rank.worker) for rank in ranks))
        return [members.shards[each] for each in {at for w in workers for at, _ in w.ranks}]

    return watch


class Directory:
    """Safe from many threads. Its methods raise `UnavailableError` when the index does."""

    def __init__(self, index: Index, clock: Callable[[], float]) -> None:
        self._index = index
        self._clock = clock
        self._members = self._populated = Members(b"", [])
        self._valid_until = -math.inf
        self._watch: Watch = lambda _: ()
        self._crowds = Crowds()

    def watch(self, watch: Watch) -> None:
        """From now on those shards' stats are read again every few seconds. By default none are,
        since every shard and engine reading them all would cost the square of the fleet."""
        if watch is not self._watch:
            self._watch, self._valid_until = watch, -math.inf

    def members(self) -> Members:
        """Never lists a lapsed shard. It may lack a change made since the last probe."""
        return self._members if self._clock() < self._valid_until else self.current()

    def current(self) -> Members:
        """Asks the index what has changed."""
        return self._update(self._watch, is_due=self._clock() >= self._valid_until)

    def refresh(self) -> Members:
        """As `current`, and with every shard's latest stats."""
        return self._update(every_shard, is_due=True)

    def last_known(self) -> Members:
        """Without asking the index, so its shards may have gone."""
        return self._members

    def last_populated(self) -> Members:
        """`last_known`, passing over an index that has just been emptied."""
        return self._populated

    def adopt(self, members: Members) -> None:
        """Starts from what was read elsewhere."""
        self._members = self._populated = members

    def probe(self, spans: Sequence[Span]) -> tuple[Members, list[list[HolderRun]]]:
        """Returns the current members, and which of them hold each span's blocks."""
        members = self._members

        def writers_at(epoch: bytes) -> frozenset[bytes]:
            nonlocal members
            members = self.members() if epoch == self._members.epoch else self.current()
            return members.writers

        runs = probe(self._index.blocks, self._crowds, spans, writers_at, self._clock())
        return members, runs

    def _update(self, watch: Watch, is_due: bool) -> Members:
        known, asked_at = self._members, self._clock()
        changes = self._index.membership.changes(known.epoch)
        members, changed = known.after(changes), {each.name for each in changes.shards}
        watched = watch(members) if is_due or changed else ()
        if stale := [each for each in watched if is_due or each.name in changed]:
            stats = self._index.membership.stats([each.name for each in stale])
            incarnations = (each.incarnation for each in stale)
            members = members.with_stats(dict(zip(incarnations, stats, strict=True)))
        # A change does not put off the next reading of stats, unless a shard may lapse before it.
        valid_until = asked_at + changes.valid_s
        self._valid_until = valid_until if is_due else min(valid_until, self._valid_until)
        self._members = members
        if members.shards:
            self._populated = members
        return members
