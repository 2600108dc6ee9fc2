"""Invalidates pages on every shard of a deployment."""

import os
import time
from typing import Any

import ray

from kvcluster.config.schema import Config
from kvcluster.errors import UnavailableError
from kvcluster.store.invalidation import Selector
from kvcluster_actors.calls import NoSuchActorError, find_actor, result
from kvcluster_actors.names import namespace_of, shard_actor_names


def invalidate(config: Config, selector: Selector) -> int:
    """Two rounds. In the first, each shard drops its pages and takes no new ones, or else one
    that is done could pull them back from one that is not. The second lifts that."""
    token, limit_s = os.urandom(8), config.timeouts.invalidate_s
    holds_s = (2 * limit_s + config.timeouts.lapse_s, 0.0)
    return sum(_round(config, selector, token, hold_s) for hold_s in holds_s)


def _round(config: Config, *arguments: object) -> int:
    """A shard that does not answer is killed. Its empty successor then answers for it."""
    num_pages, done = 0, set[str]()
    killed: set[str] = set()
    deadline = time.monotonic() + config.timeouts.invalidate_s
    while names := set(shard_actor_names(config.name)) - done:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"{', '.join(sorted(names))} neither acknowledged nor could be fenced off, "
                "so it may still serve those pages; invalidate again"
            )
        calls: dict[str, tuple[Any, Any]] = {}
        for name in names:
            try:
                actor = find_actor(name, namespace_of(config.name), deadline)
            except NoSuchActorError:  # it has just gone for good
                continue
            calls[name] = actor, actor.invalidate.remote(*arguments)
        waiting = [pending for _, pending in calls.values()]
        _, silent = ray.wait(waiting, num_returns=len(waiting), timeout=config.timeouts.lapse_s)
        for name, (actor, pending) in calls.items():
            if pending not in silent:
                try:
                    num_pages += result(pending, config.timeouts.call_s, name)
                    done.add(name)
                except UnavailableError:  # restarting already
                    time.sleep(0.1)
            elif name not in killed:
                killed.add(name)
                ray.kill(actor, no_restart=False)
    return num_pages
