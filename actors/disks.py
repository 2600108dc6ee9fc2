"""What the supervisor knows of its shards' disks."""

import time
from dataclasses import dataclass, field

from kvcluster.protocol.records import Placement
from kvcluster.store.disk.roll_call import Notice, RollCall
from kvcluster_actors.shard import ShardState


@dataclass(frozen=True)
class DiskProgress:
    """By shard. Each of these serves from memory meanwhile."""

    settling: set[str] = field(default_factory=set)
    """Those whose disk should serve in a moment."""
    troubles: dict[str, str] = field(default_factory=dict)
    """Why a disk does not serve, if that may need someone to act."""
    refused: set[str] = field(default_factory=set)
    """Those of `troubles` whose disk could not be opened."""


class Disks:
    """Only `roll_call` is safe from many threads."""

    def __init__(self, start_s: float) -> None:
        self.roll_call = RollCall()
        self._heard: set[str] = set()
        """The shards that have said what slab they have, if any."""
        self._without_slab: set[str] = set()
        self._settling_since: dict[str, tuple[bytes, float]] = {}
        """With the shard's incarnation."""
        self._patient_until = time.monotonic() + start_s / 4
        self._settle_s = start_s / 2

    def notices(self, placed: set[str]) -> dict[str, Notice]:
        """At first it admits no slab before all have reported, since any may have news.

        A slab that was lost leaves the roll, or the rest would wait for it after a full stop.
        """
        self._heard &= placed
        self._without_slab &= placed
        self._settling_since = {k: v for k, v in self._settling_since.items() if k in placed}
        admits = placed <= self._heard or time.monotonic() > self._patient_until
        return self.roll_call.notices(placed - self._without_slab, admits=admits)

    def hear(self, placement: Placement, state: ShardState, progress: DiskProgress) -> None:
        actor, name = placement.actor_name, placement.name
        if state.slab:
            self.roll_call.hear(actor, state.slab)
            self._heard.add(actor)
            self._without_slab.discard(actor)
        elif not state.is_disk_settling:
            self._heard.add(actor)
            self._without_slab.add(actor)
        if state.disk_trouble:
            progress.troubles[name] = state.disk_trouble
        if state.is_disk_refused:
            progress.refused.add(name)
        if not state.is_disk_settling:
            self._settling_since.pop(actor, None)
        elif self._seconds_settling(actor, state.incarnation) < self._settle_s:
            progress.settling.add(name)
        else:
            progress.troubles[name] = f"its disk is not ready after {self._settle_s:g} s"

    def _seconds_settling(self, actor: str, incarnation: bytes) -> float:
        known = self._settling_since.get(actor)
        if known is None or known[0] != incarnation:
            known = self._settling_since[actor] = incarnation, time.monotonic()
        return time.monotonic() - known[1]
