"""The speeds that a shard has measured, or has been told by its engines."""

import time
from collections.abc import Container

from kvcluster.routing.pull_cost import MIN_TIMED_BYTES
from kvcluster.routing.speeds import SpeedEstimator, assumed_speed


class MeasuredSpeeds:
    def __init__(self) -> None:
        self.prefill: dict[str, float] = {}
        """Tokens a second, by worker."""
        self._links: dict[str, SpeedEstimator] = {}

    def link(self, name: str) -> SpeedEstimator:
        return self._links.get(name) or self._links.setdefault(
            name, SpeedEstimator(assumed_speed(name), time.monotonic)
        )

    def observe(self, link: str, num_bytes: int, seconds: float) -> None:
        if num_bytes >= MIN_TIMED_BYTES:
            self.link(link).observe(num_bytes, seconds)

    def keep_only(self, workers: Container[str]) -> None:
        self.prefill = {name: each for name, each in list(self.prefill.items()) if name in workers}

    def link_speeds(self) -> dict[str, float]:
        return {name: each.value for name, each in list(self._links.items()) if each.is_measured}
