"""The cluster that a trace is replayed on."""

from dataclasses import dataclass, field

from kvcluster.routing.speeds import Speeds
from kvcluster.store.eviction.policy import DEFAULT_POLICY

ROUTINGS = ("kvcluster", "round-robin")
DEFAULT_BYTES_PER_TOKEN = 128 << 10  # Llama 3.1 8B


@dataclass(frozen=True, kw_only=True)
class Setup:
    workers: int
    capacity_tokens: int
    """Each worker's."""
    routing: str = ROUTINGS[0]
    eviction: str = DEFAULT_POLICY
    bytes_per_token: float = DEFAULT_BYTES_PER_TOKEN
    heartbeat_s: float = 1.0
    speeds: Speeds = field(default_factory=Speeds)
