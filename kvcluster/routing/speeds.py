"""How fast a worker computes and fetches KV, and how that is measured."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

_MIN_WEIGHT = 0.3
_NOISE = 2.0


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """The defaults stand in until there is a measurement: a mid-sized model, a 100 Gb/s network."""

    prefill_tokens_per_s: float = 10_000.0
    link_bytes_per_s: float = 10e9
    host_bytes_per_s: float = 25e9


OWN_DISK = "disk"
"""The name of a shard's link to its own disk. Other links go by the node at their far end."""


def disk_link(node_link: str) -> str:
    return f"{node_link}-{OWN_DISK}"


def assumed_speed(link: str) -> float:
    """Stands in until a link is measured. A disk is taken for a modest NVMe drive."""
    if link.endswith(OWN_DISK):
        return 2e9 if link == OWN_DISK else 1.5e9
    return Speeds().link_bytes_per_s


def should_pull(num_tokens: int, num_bytes: float, speeds: Speeds) -> bool:
    """Whether fetching `num_bytes` from a peer beats computing the `num_tokens` they stand for."""
    return num_bytes / speeds.link_bytes_per_s < num_tokens / speeds.prefill_tokens_per_s


def levelled(speeds: Mapping[str, float]) -> dict[str, float]:
    """Workers with no wide gap between their measured speeds all get their mean.

    A measurement varies with the prompts and batches that a worker happened to get. Taken as it
    is, it would draw requests away from their pages, and starve a worker that was once timed slow.
    """
    groups: list[list[str]] = []
    for name in sorted(speeds, key=speeds.__getitem__):
        if not groups or speeds[name] > _NOISE * speeds[groups[-1][-1]]:
            groups.append([])
        groups[-1].append(name)
    means = ((group, geometric_mean(speeds[name] for name in group)) for group in groups)
    return {name: mean for group, mean in means for name in group}


class SpeedEstimator:
    """A moving average of one speed. Safe from many threads.

    A link that is judged slow is not used, and so would never be measured again. Its user
    therefore pulls if `should_pull(...) or link.claim_probe()`. Samples lose half their weight
    every `half_life_s`, so a few such probes undo a slow spell of any length.
    """

    def __init__(
        self, default: float, clock: Callable[[], float], half_life_s: float = 5.0
    ) -> None:
        self.value = default
        self.is_measured = False
        self._clock = clock
        self._half_life_s = half_life_s
        self._usual_amount = 0.0
        self._sampled_at = self._probed_at = -math.inf
        self._lock = threading.Lock()

    def observe(self, amount: float, seconds: float) -> None:
        """`amount` of bytes or tokens took `seconds`. A sample that gives no speed is ignored."""
        if not (0 < amount < math.inf and 0 < seconds < math.inf):
            return
        with self._lock:
            now = self._clock()
            faded = 1 - 0.5 ** ((now - self._sampled_at) / self._half_life_s)
            weight = max(_MIN_WEIGHT, faded)
            self._usual_amount += weight * (amount - self._usual_amount)
            # A small sample shows mostly fixed costs.
            weight *= min(1.0, amount / self._usual_amount)
            # Geometric, or a spell 100 times slower would outweigh a hundred good samples.
            self.value *= (amount / seconds / self.value) ** weight
            self._sampled_at, self.is_measured = now, True

    def claim_probe(self) -> bool:
        """True for one caller in each `half_life_s` that has had no sample."""
        with self._lock:
            now = self._clock()
            if now - max(self._sampled_at, self._probed_at) < self._half_life_s:
                return False
            self._probed_at = now
            return True
