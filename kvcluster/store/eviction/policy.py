"""Which saved pages are worth less than their recency says.

A use makes a page *due* at the time of that use, less any penalty from the policy, and the store
evicts the page that is due first. A page's *priority* is its due time counted from now. Priorities
need no common clock, so shards can compare them.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from kvcluster.errors import ConfigError
from kvcluster.store.eviction.adaptive import Adaptive
from kvcluster.store.records import Rating

POLICIES = ("adaptive", "lru")
DEFAULT_POLICY = "adaptive"


class EvictionPolicy(Protocol):
    max_penalty_s: float
    """The most that it would give a page now."""

    def rate(self, keys: Sequence[bytes], num_found: int) -> Rating:
        """Rates a chain whose first `num_found` pages are already here. It changes nothing."""

    def saved(self, keys: Sequence[bytes], num_found: int) -> Rating:
        """Rates a chain, and learns that an engine has saved it."""

    def recent_saves(self, span_s: float) -> bytes:
        """What this shard saved in the last `span_s`, for its peers' policies."""

    def hear(self, recent_saves: Sequence[bytes]) -> None:
        """Takes peers' recent saves, which may repeat."""


class LeastRecentlyUsed:
    max_penalty_s = 0.0

    def rate(self, keys: Sequence[bytes], num_found: int) -> Rating:
        return Rating([0.0] * len(keys), len(keys))

    def saved(self, keys: Sequence[bytes], num_found: int) -> Rating:
        return self.rate(keys, num_found)

    def recent_saves(self, span_s: float) -> bytes:
        return b""

    def hear(self, recent_saves: Sequence[bytes]) -> None:
        pass


def make_policy(name: str, clock: Callable[[], float]) -> EvictionPolicy:
    """A policy for one store. `clock` is that store's."""
    if name not in POLICIES:
        raise ConfigError(f"eviction must be {' or '.join(POLICIES)}, not {name!r}")
    return Adaptive(clock) if name == "adaptive" else LeastRecentlyUsed()
