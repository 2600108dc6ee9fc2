"""What a replay counts."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Outcome:
    computed_tokens: list[int]
    """By worker."""
    requests: int = 0
    hit_tokens: int = 0
    pulled_tokens: int = 0
    spilled_tokens: int = 0
    disk_written_tokens: int = 0
    hit_tokens_by_tier: Counter[int] = field(default_factory=Counter)
    """By the tier that they were read from, whether the worker's own or a peer's."""

    @classmethod
    def of(cls, num_workers: int) -> "Outcome":
        return cls([0] * num_workers)

    def count(self, worker: int, num_tokens: int, hit_tokens: int) -> None:
        self.requests += 1
        self.hit_tokens += hit_tokens
        self.computed_tokens[worker] += num_tokens - hit_tokens

    @property
    def hit_rate(self) -> float:
        """The share of input tokens that were loaded."""
        return self.hit_tokens / (self.hit_tokens + sum(self.computed_tokens))

    @property
    def max_load_ratio(self) -> float:
        """The busiest worker's computed tokens over the mean."""
        return max(self.computed_tokens) * len(self.computed_tokens) / sum(self.computed_tokens)
