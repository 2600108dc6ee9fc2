"""The speeds that a shard has measured, or has been told by its engines."""

import time
from collections.abc import Container

from kvcluster.protocol.records import ShardRecord
from kvcluster.routing.pull_cost import MIN_TIMED_BYTES
from kvcluster.routing.speeds import SpeedEstimator, Speeds


class MeasuredSpeeds:
    def __init__(self) -> None:
        self.prefill: dict[str, float] = {}
        """Tokens a second, by worker."""
        self._links: dict[str, SpeedEstimator] = {}

    def link(self, owner: ShardRecord) -> SpeedEstimator:
        name = owner.link_name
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
