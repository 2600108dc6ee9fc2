"""When a request would reach its first token on one worker.

|  in its pool  | in its host tier | on peers or disks, or computed |  computed  |
0          pool_tokens       + host_tokens                   cached_tokens    prompt
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvcluster.routing.speeds import Speeds, should_pull

Prefix = Sequence[tuple[int, bytes]]
"""Points along a prompt, shortest first: the number of tokens so far, and their block's hash."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """With only `name` and `queued_tokens`, as when the index is down, it ranks by load."""

    name: str
    queued_tokens: int | None = None
    """Prefill tokens waiting there, if the scheduler knows."""
    cached_tokens: int = 0
    """Its hit if it pulled all that the cluster holds for it, its own part included."""
    pool_tokens: int = 0
    """How many of those its own pool serves."""
    host_tokens: int = 0
    """How many more its own host tier serves."""
    bytes_per_token: float = 0.0
    """What one of its ranks moves for a token, since ranks move theirs side by side."""
    speeds: Speeds = field(default_factory=Speeds)
    prefix: Prefix = ()
    """The prompt in its namespace, at the blocks that `recent.sample_blocks` names."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    name: str
    queued_tokens: int
    local_tokens: int
    """In its pool or host tier, or about to be."""
    pulled_tokens: int
    computed_tokens: int
    queue_s: float
    transfer_s: float
    prefill_s: float
    repeated_s: float
    """The part of `prefill_s` that repeats what another worker was just sent to compute."""

    @property
    def ttft_s(self) -> float:
        return self.queue_s + self.transfer_s + self.prefill_s

    @property
    def cost_s(self) -> float:
        """What workers are ranked by. Repeated work counts twice: it delays later requests too."""
        return self.ttft_s + self.repeated_s

    @property
    def explanation(self) -> str:
        text = (
            f"first token in {_ms(self.ttft_s)}: "
            f"{_ms(self.queue_s)} behind {self.queued_tokens} queued tokens, "
            f"{_ms(self.transfer_s)} to load {self.local_tokens} local tokens "
            f"and {self.pulled_tokens} from peers or disks, "
            f"{_ms(self.prefill_s)} to compute {self.computed_tokens}"
        )
        if self.repeated_s:
            text += f", of which {_ms(self.repeated_s)} repeat a request just routed elsewhere"
        return text


def estimate(
    prompt_tokens: int,
    candidate: Candidate,
    queued_tokens: int,
    coming_here: int = 0,
    coming_anywhere: int = 0,
) -> Estimate:
    """The `coming` tokens are the longest prefix shared with requests that were just routed."""
    speeds, bytes_per_token = candidate.speeds, candidate.bytes_per_token
    held = min(candidate.pool_tokens + candidate.host_tokens, prompt_tokens)
    local = max(held, min(coming_here, prompt_tokens))
    remote = max(0, min(candidate.cached_tokens, prompt_tokens) - local)
    pulled = remote if should_pull(remote, remote * bytes_per_token, speeds) else 0
    computed = prompt_tokens - local - pulled
    repeated = max(0, min(coming_anywhere, prompt_tokens) - local - remote)
    return Estimate(
        name=candidate.name,
        queued_tokens=queued_tokens,
        local_tokens=local,
        pulled_tokens=pulled,
        computed_tokens=computed,
        queue_s=queued_tokens / speeds.prefill_tokens_per_s,
        transfer_s=bytes_per_token
        * (candidate.host_tokens / speeds.host_bytes_per_s + pulled / speeds.link_bytes_per_s),
        prefill_s=computed / speeds.prefill_tokens_per_s,
        repeated_s=repeated / speeds.prefill_tokens_per_s,
    )


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"
