"""How long a page is worth keeping after a use.

A use makes a page due at the time of that use plus what the policy grants, and the store evicts
the page that is due first. A page's *priority* is the seconds until it is due, negative once it is
overdue. Priorities need no common clock, so shards can compare them.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from kvcluster.errors import ConfigError
from kvcluster.store.eviction.adaptive import Adaptive
from kvcluster.store.records import Grant

POLICIES = ("adaptive", "lru")
DEFAULT_POLICY = "adaptive"


class EvictionPolicy(Protocol):
    def saved(self, keys: Sequence[bytes], num_found: int) -> Grant:
        """An engine saved this chain, whose first `num_found` pages were already here."""

    def loaded(self) -> float:
        """The seconds granted to a page that is read, or copied in without a priority."""

    def recent_saves(self, span_s: float) -> bytes:
        """What this shard saved in the last `span_s`, for its peers' policies."""

    def hear(self, recent_saves: Sequence[bytes], capacity_pages: float) -> None:
        """Takes peers' recent saves, which may repeat, and the whole cluster's capacity."""


class LeastRecentlyUsed:
    def saved(self, keys: Sequence[bytes], num_found: int) -> Grant:
        return Grant([0.0] * len(keys), len(keys))

    def loaded(self) -> float:
        return 0.0

    def recent_saves(self, span_s: float) -> bytes:
        return b""

    def hear(self, recent_saves: Sequence[bytes], capacity_pages: float) -> None:
        pass


def make_policy(name: str, clock: Callable[[], float]) -> EvictionPolicy:
    """A policy for one store. `clock` is that store's."""
    if name not in POLICIES:
        raise ConfigError(f"eviction must be {' or '.join(POLICIES)}, not {name!r}")
    return Adaptive(clock) if name == "adaptive" else LeastRecentlyUsed()
