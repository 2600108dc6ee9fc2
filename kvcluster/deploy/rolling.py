"""Moves a running deployment to a new config or version, one shard at a time.

The supervisor goes first, and its successor creates any missing shard the new way. So replacing
a shard is draining it and killing it. Each actor knows its own release, and a roll-out that was
cut short can be run again, or run with the old config.
"""

import contextlib
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from kvcluster.client.commands import Commander, Drained
from kvcluster.config.schema import Config
from kvcluster.config.sizes import format_size
from kvcluster.deploy import on_ray
from kvcluster.deploy.changes import changes, model_changes, require_rollable, unrollable
from kvcluster.deploy.on_nodes import start_on
from kvcluster.deploy.resolving import require_room
from kvcluster.errors import DeploymentError, KVClusterError, UnavailableError
from kvcluster.index.directory import Directory
from kvcluster.index.mail import open_mail
from kvcluster.index.opening import open_index
from kvcluster.protocol.records import Geometry, Placement, ShardRecord
from kvcluster.shard.placement import Node, select_nodes
from kvcluster_actors.calls import NoSuchActorError, call, find_actor
from kvcluster_actors.names import SUPERVISOR_NAME, namespace_of
from kvcluster_actors.nodes import live_nodes
from kvcluster_actors.release import installed_version
from kvcluster_actors.shard import ShardState

_DRAIN_S = 600.0
_POLL_S = 0.1
_DISK_KEYS = frozenset({"pool.disk_path", "pool.disk_size"})


@dataclass(frozen=True)
class Rolled:
    changed: list[str] = field(default_factory=list)
    shards: list[Drained] = field(default_factory=list)
    """Those replaced or removed, in order."""


def roll(config: Config, geometry: Geometry | None, tell: Callable[[str], None]) -> Rolled:
    """Does nothing if there is no such deployment, or it is up to date. `tell` hears each step."""
    try:
        supervisor = find_actor(SUPERVISOR_NAME, namespace_of(config.name))
    except NoSuchActorError:
        return Rolled()
    running, running_geometry = on_ray.describe(supervisor, config.timeouts.start_s)
    shards = on_ray.shard_releases(config)
    changed = changes(config, [running, *shards]) or model_changes(geometry, running_geometry)
    if not changed:
        return Rolled()
    require_rollable(config.name, changed)
    if on_ray.uses_gpus(config) != running.on_gpus:
        raise unrollable(config.name, ["pool.device"])
    is_new_model = bool(model_changes(geometry, running_geometry))
    if geometry := geometry or running_geometry:
        require_room(config, geometry.layout)
    nodes = select_nodes(live_nodes(), config.placement, running.on_gpus)
    _require_installed(nodes, config.timeouts.start_s)
    stale = [s.placement for s in shards if s.placement and (is_new_model or changes(config, [s]))]
    # Only a disk that is new to a shard can stop a roll-out. A broken one must not.
    new_disks = {
        s.placement for s in shards if s.placement and _DISK_KEYS.intersection(changes(config, [s]))
    }
    tell(f"Rolling out another {', '.join(changed)}")
    with contextlib.closing(_Rollout(config, geometry, nodes, tell)) as rollout:
        rollout.run(supervisor, running.control, stale, new_disks)
    for path in sorted({each.config.pool.disk_path or "" for each in (running, *shards)}):
        if path and path != config.pool.disk_path:
            tell(
                f"Delete {Path(path, config.name)} on every node: "
                "its pages stay there, and no invalidation reaches them now"
            )
    return Rolled(changed, rollout.done)


def _require_installed(nodes: list[Node], timeout_s: float) -> None:
    """Or else a shard would be emptied, only to come back as it was."""
    asked = [(node, start_on(node, installed_version, timeout_s=timeout_s)) for node in nodes]
    for node, wait in asked:
        if (theirs := wait()) != installed_version():
            raise DeploymentError(
                f"Ray node {node.id[:8]} has kvcluster {theirs} installed, and this process "
                f"{installed_version()}; install the same on every node first"
            )


class _Rollout:
    def __init__(
        self,
        config: Config,
        geometry: Geometry | None,
        nodes: list[Node],
        tell: Callable[[str], None],
    ) -> None:
        self.done: list[Drained] = []
        self._config = config
        self._geometry = geometry
        self._node_ids = {node.id for node in nodes}
        self._tell = tell
        self._index = open_index(config.redis_url, config.name, config.timeouts.call_s)
        self._mail = open_mail(config.redis_url, config.name, config.timeouts.call_s)
        self._directory = Directory(self._index, time.monotonic)
        self._orders = Commander(self._directory, self._mail.mail)

    def run(
        self, supervisor: Any, control: str, stale: list[Placement], new_disks: Container[Placement]
    ) -> None:
        start_s = self._config.timeouts.start_s
        serving = {each.placement for each in self._directory.refresh().shards.values()}
        call(supervisor, time.monotonic() + start_s, "stop")
        self._kill(SUPERVISOR_NAME, supervisor)
        try:
            # These have nothing to hand on, and may be waiting for just this change.
            for placement in (each for each in stale if each not in serving):
                self._remove(placement)
                self._note(Drained(shards=(placement.name,), moved_bytes=0, left_bytes=0))
        finally:
            supervisor = on_ray.create_supervisor(self._config, self._geometry, control)
        # Those that go for good are last, when every shard that could take their pages is there.
        for placement in sorted(
            serving.intersection(stale), key=lambda p: (not self._stays(p), p.node, p.slot)
        ):
            # It also fails if a later roll-out has replaced our supervisor.
            on_ray.await_shards(supervisor, start_s)
            record = self._record(placement)
            drained = self._drain(placement, record)
            self._remove(placement)
            if self._stays(placement):
                self._await_successor(placement, needs_disk=placement in new_disks)
            self._note(drained, self._stays(placement) and self._keeps_disk(record))

    def close(self) -> None:
        self._mail.close()
        self._index.close()

    def _stays(self, placement: Placement) -> bool:
        has_slot = bool(placement.gpu) or placement.slot < self._config.placement.shards_per_node
        return has_slot and placement.node_id in self._node_ids

    def _keeps_disk(self, record: ShardRecord | None) -> bool:
        """True if the shard's successor opens the slab that it writes to."""
        disk, path = record and record.stats and record.stats.disk, self._config.pool.disk_path
        if not (disk and path):
            return False
        return disk.state == "ready" and Path(disk.path).parent == Path(path, self._config.name)

    def _drain(self, placement: Placement, record: ShardRecord | None) -> Drained:
        self._tell(f"Draining {placement.name}")
        has_disk = record and record.stats and record.stats.disk
        flush_s = record.read_timeouts().flush_s if record and has_disk else 0  # by its own config
        try:
            return self._orders.drain(placement.name, None, _DRAIN_S + flush_s)
        except BaseException:
            with contextlib.suppress(KVClusterError):
                self._orders.undrain(placement.name, None)
            raise

    def _remove(self, placement: Placement) -> None:
        record = self._record(placement)
        with contextlib.suppress(NoSuchActorError):
            self._kill(placement.actor_name, self._find(placement.actor_name))
        if record:  # or peers would ask it for pages until its heartbeat lapsed
            self._index.membership.withdraw(record.name, record.incarnation)

    def _kill(self, name: str, actor: Any) -> None:
        """Returns once the name is free, or is another actor's."""
        ray.kill(actor)
        deadline = time.monotonic() + self._config.timeouts.start_s
        with contextlib.suppress(NoSuchActorError):
            while self._find(name) == actor:
                if time.monotonic() > deadline:
                    raise UnavailableError(f"Ray has not ended {name}")
                time.sleep(_POLL_S)

    def _await_successor(self, placement: Placement, *, needs_disk: bool) -> None:
        timeouts = self._config.timeouts
        deadline, failing_since = time.monotonic() + timeouts.start_s, None
        while True:
            try:
                actor = self._find(placement.actor_name)
                state: ShardState = call(actor, deadline, "ensure_started", self._geometry)
                why = state.index_failure
                if needs_disk and state.is_disk_refused:
                    why, deadline = state.disk_trouble, time.monotonic()
                elif needs_disk and state.is_disk_settling and not state.slab:
                    why = "its disk has not opened"
                if why is None:
                    return
            except UnavailableError as error:
                why = str(error)
            except KVClusterError as error:
                # Engines hold the old pool's memory until they notice that it has gone.
                why, failing_since = str(error), failing_since or time.monotonic()
                deadline = min(deadline, failing_since + timeouts.lapse_s)
            time.sleep(_POLL_S)
            if time.monotonic() > deadline - _POLL_S:
                raise DeploymentError(
                    f"the roll-out stopped at {placement.name}, which does not serve: {why}. "
                    "The other shards go on; roll out a corrected config, or the old one"
                )

    def _note(self, drained: Drained, keeps_disk: bool = False) -> None:
        self.done.append(drained)
        moved, left = format_size(drained.moved_bytes), format_size(drained.left_bytes)
        fate = "was left to its disk" if keeps_disk else "was lost"
        self._tell(f"{drained.shards[0]} is done: {moved} went to peers, and {left} {fate}")

    def _record(self, placement: Placement) -> ShardRecord | None:
        live = self._directory.refresh().shards.values()
        return next((each for each in live if each.placement == placement), None)

    def _find(self, name: str) -> Any:
        return find_actor(name, namespace_of(self._config.name))
