"""Every exported metric. Prometheus sees each as `ray_kvcluster_NAME`."""

from dataclasses import dataclass
from typing import Literal

SOURCES = ("local", "host", "disk", "mapped", "nccl", "tcp")
TIERS = ("pool", "host", "disk")
SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    meaning: str
    labels: tuple[str, ...] = ()
    """Besides `deployment`, and `shard` for those that a shard exports."""
    expected: tuple[str, ...] = ()
    """Values of a counter's label whose series exist from the start, so that a rate over them
    shows their first event too."""


def _counter(name: str, meaning: str, label: str = "", expected: tuple[str, ...] = ()) -> Metric:
    return Metric(name, "counter", meaning, (label,) if label else (), expected)


_PULL_FAILURES = ("broken", "checksum", "disk", "lease", "nccl", "peer", "timeout")
_LOAD_FAILURES = ("copy", "lease", "shard")
_DISK_EVENTS = (
    "damaged_disk_pages",
    "failed_disk_reads",
    "failed_disk_writes",
    "unwritten_disk_pages",
)

# Counted by engines.
REQUESTS = _counter("requests", "Requests that looked for a prefix.")
PROMPT_TOKENS = _counter("prompt_tokens", "Their prompts' tokens.")
HIT_TOKENS = _counter("hit_tokens", "Tokens loaded into engines.", "source", SOURCES)
MISSES = _counter(
    "misses",
    "Requests that loaded nothing.",
    "reason",
    ("cold", "short", "declined", "index", "pool_full", "copy", "shard", *_PULL_FAILURES),
)
UNCACHEABLE = _counter(
    "uncacheable_requests", "Requests that could not be keyed.", "reason", ("invalid", "media")
)
FAILED_LOADS = _counter("failed_loads", "Loads that failed, on any rank.", "reason", _LOAD_FAILURES)
FAILED_SAVES = _counter("failed_saves", "Saves that failed, on any rank.", "reason", _LOAD_FAILURES)

# Counted by shards.
PULLED_BYTES = _counter("pulled_bytes", "Bytes brought into the pool.", "transport", SOURCES[1:])
TRANSFER_SECONDS = Metric("transfer_seconds", "histogram", "One transfer's time.", ("transport",))
MOVED_BYTES = _counter("moved_bytes", "Bytes moved for no load.", "purpose", ("demoted", "spilled"))
FAILED_PULLS = _counter("failed_pulls", "Failed exchanges with peers.", "reason", _PULL_FAILURES)
EVICTIONS = _counter("evictions", "Pages evicted.", "tier", TIERS)
EXPIRED_LEASES = _counter("expired_leases", "Leases that ran out.")
STALE_ANSWERS = _counter("stale_index_answers", "Pulls whose owner lacked what the index said.")
INDEX_FAILURES = _counter("index_failures", "Failed rounds of publishing to the index.")
EVENTS = _counter("events", "A shard's other counters.", "event", ("index_rebuilds", *_DISK_EVENTS))
DISK_BYTES = _counter("disk_bytes", "Bytes of the disk's I/O.", "direction", ("read", "written"))
DISK_STATE = Metric("disk_state", "gauge", "1 for the state that the disk is in.", ("state",))
DISK_QUEUED_PAGES = Metric("disk_queued_pages", "gauge", "Pages saved and not yet written.")
CAPACITY_BYTES = Metric("capacity_bytes", "gauge", "A tier's size.", ("tier",))
USED_BYTES = Metric("used_bytes", "gauge", "Its bytes in use.", ("tier",))
SUB_POOL_BYTES = Metric("sub_pool_bytes", "gauge", "Bytes of stored pages.", ("tier", "sub_pool"))
TENANT_BYTES = Metric("tenant_bytes", "gauge", "A tenant's bytes in all tiers.", ("tenant",))
TENANT_HIT_TOKENS = _counter("tenant_hit_tokens", "Tokens loaded for it.", "tenant", ("other",))
LEASES = Metric("leases", "gauge", "Leases held.", ("tier",))
ATTACHED_RANKS = Metric("attached_ranks", "gauge", "Engine ranks attached.")
REFUSED_WORKERS = Metric("refused_workers", "gauge", "Workers lately refused an attachment.")

# Counted by the supervisor.
SHARDS = Metric("shards", "gauge", "Shards that are serving, waiting or failed.", ("state",))
RESTARTS = _counter("restarts", "Times that a shard came back with empty memory.", "shard")

FROM_ENGINES = {
    "requests": REQUESTS,
    "prompt_tokens": PROMPT_TOKENS,
    "hit_tokens": HIT_TOKENS,
    "misses": MISSES,
    "uncacheable": UNCACHEABLE,
    "failed_loads": FAILED_LOADS,
    "failed_saves": FAILED_SAVES,
}
"""By the first part of a counter's name."""
OF_SUPERVISOR = (SHARDS, RESTARTS)
OF_SHARD = (
    *FROM_ENGINES.values(),
    PULLED_BYTES,
    TRANSFER_SECONDS,
    MOVED_BYTES,
    FAILED_PULLS,
    EVICTIONS,
    EXPIRED_LEASES,
    STALE_ANSWERS,
    INDEX_FAILURES,
    EVENTS,
    DISK_BYTES,
    DISK_STATE,
    DISK_QUEUED_PAGES,
    CAPACITY_BYTES,
    USED_BYTES,
    SUB_POOL_BYTES,
    TENANT_BYTES,
    TENANT_HIT_TOKENS,
    LEASES,
    ATTACHED_RANKS,
    REFUSED_WORKERS,
)

Series = tuple[Metric, tuple[str, ...]]
"""A metric, and the values of its labels."""
