"""The speeds that a shard has measured, or has been told by its engines."""

import time
from collections.abc import Container, Iterable, Mapping

from kvcluster.protocol.records import ShardRecord
from kvcluster.routing.speeds import SpeedEstimator, Speeds

MIN_TIMED_BYTES = 1 << 20
"""A smaller pull shows mostly fixed costs, so it is neither timed nor ever declined."""
_OFFER_S = 0.002  # the Ray call that comes before each transfer, and is not timed with it


class Gauges:
    def __init__(self) -> None:
        self.prefill: dict[str, float] = {}
        """Tokens a second, by worker."""
        self._links: dict[str, SpeedEstimator] = {}

    def link(self, owner: ShardRecord) -> SpeedEstimator:
        name = link_name(owner)
        return self._links.get(name) or self._links.setdefault(
            name, SpeedEstimator(Speeds().link_bytes_per_s, time.monotonic)
        )

    def observe(self, owner: ShardRecord, num_bytes: int, seconds: float) -> None:
        if num_bytes >= MIN_TIMED_BYTES:
            self.link(owner).observe(num_bytes, seconds)

    def keep_only(self, workers: Container[str]) -> None:
        self.prefill = {name: each for name, each in list(self.prefill.items()) if name in workers}

    def link_speeds(self) -> dict[str, float]:
        return {name: each.value for name, each in list(self._links.items()) if each.is_measured}


def link_name(owner: ShardRecord) -> str:
    return f"node{owner.placement.node}"


def pull_seconds(
    speeds: Mapping[str, float], pieces: Iterable[tuple[int, Iterable[ShardRecord]]]
) -> float:
    """For a shard with these link speeds to fetch each piece's bytes from its fastest owner."""
    default = Speeds().link_bytes_per_s
    return sum(
        _OFFER_S
        + num_bytes
        / max((speeds.get(link_name(each), default) for each in owners), default=default)
        for num_bytes, owners in pieces
    )
