"""Invalidates pages on every shard of a deployment."""

import contextlib
import os
import time
from typing import Any, NamedTuple

import ray

from kvcluster.config.schema import Config
from kvcluster.errors import UnavailableError
from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.disk.roll_call import RollCall
from kvcluster.store.invalidation import Selector
from kvcluster_actors.calls import NoSuchActorError, call_shards, find_actor, result
from kvcluster_actors.names import namespace_of, shard_actor_names

_RETRY_S = 0.1


class _Call(NamedTuple):
    actor: Any
    pending: Any


def invalidate(config: Config, selector: Selector, roll_call: RollCall) -> int:
    """Two rounds. In the first, each shard drops its pages and takes no new ones, or else one
    that is done could pull them back from one that is not. The second lifts that. Between them,
    the disks record it."""
    token, timeouts = os.urandom(8), config.timeouts
    num_pages = _round(config, selector, token, timeouts.invalidation_s)
    is_durable = config.pool.disk_path is None or _record(config, roll_call.announce(selector))
    # A shard that has restarted since the first round had no fence, and may have written pages.
    if (num_late := _round(config, selector, token, 0.0)) and config.pool.disk_path:
        is_durable = _record(config, roll_call.announce(selector))
    if not is_durable:
        raise UnavailableError(
            "no shard serves those pages now, but no disk could record that, so they could return "
            "after a restart; mend or wipe the disks, and invalidate again"
        )
    return num_pages + num_late


def _record(config: Config, news: Ledger) -> bool:
    """True once some disk has it for good. The others hear of it in the roll call."""
    timeouts = config.timeouts
    deadline = time.monotonic() + timeouts.invalidate_s / 2
    while time.monotonic() < deadline:
        patience_s = min(timeouts.lapse_s, deadline - time.monotonic())
        answers = call_shards(config.name, patience_s, "record_invalidation", news, patience_s / 2)
        if any(answers):
            return True
        time.sleep(_RETRY_S)
    return False


def _round(config: Config, *arguments: object) -> int:
    """A shard that neither answers nor is at work on it is killed. Its successor then answers."""
    num_pages, done, killed = 0, set[str](), set[str]()
    timeouts, calls = config.timeouts, dict[str, _Call]()
    deadline = time.monotonic() + timeouts.invalidate_s
    while names := set(shard_actor_names(config.name)) - done:
        calls = {name: call for name, call in calls.items() if name in names}
        if time.monotonic() > deadline:
            raise _overdue(names, busy=set(calls))
        for name in names - calls.keys():
            try:
                actor = find_actor(name, namespace_of(config.name), deadline)
            except NoSuchActorError:  # it has just gone for good
                continue
            calls[name] = _Call(actor, actor.invalidate.remote(*arguments))
        silent, busy = _wait(calls, timeouts.lapse_s)
        for name in calls.keys() - busy:
            actor, pending = calls.pop(name)
            if name not in silent:
                try:
                    num_pages += result(pending, timeouts.call_s, name)
                    done.add(name)
                except UnavailableError:  # restarting already
                    time.sleep(_RETRY_S)
            elif name not in killed:
                killed.add(name)
                ray.kill(actor, no_restart=False)
    return num_pages


def _wait(calls: dict[str, _Call], timeout_s: float) -> tuple[set[str], set[str]]:
    """Returns the shards that have not answered, and those of them that are still freeing pages."""

    def await_answers() -> set[str]:
        waiting = [call.pending for call in calls.values()]
        _, silent = ray.wait(waiting, num_returns=len(waiting), timeout=timeout_s / 2)
        return {name for name, call in calls.items() if call.pending in silent}

    actors = {name: calls[name].actor for name in await_answers()}
    asked = {
        name: actor.is_invalidating.remote()
        for name, actor in actors.items()
        if hasattr(actor, "is_invalidating")  # an older release's lacks it
    }
    silent, busy = await_answers(), set[str]()
    for name in silent & asked.keys():
        with contextlib.suppress(UnavailableError):
            if result(asked[name], 0, name):
                busy.add(name)
    return silent, busy


def _overdue(names: set[str], busy: set[str]) -> UnavailableError:
    if stuck := names - busy:
        return UnavailableError(
            f"{', '.join(sorted(stuck))} neither acknowledged nor could be fenced off, "
            "so it may still serve those pages; invalidate again"
        )
    return UnavailableError(
        f"{', '.join(sorted(busy))} no longer serves those pages, but has not freed them all "
        "within timeouts.invalidate_s; invalidate again"
    )
