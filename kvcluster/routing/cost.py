"""When a request would reach its first token on each worker.

|  in its pool  | in its host tier | on peers or disks, or computed |  computed  |
0          pool_tokens       + host_tokens                   cached_tokens    prompt

The engine's own cache covers the first `engine_tokens` of these, wherever else they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvcluster.routing.speeds import Speeds

Prefix = Sequence[tuple[int, bytes]]
"""Points along a prompt, shortest first: the number of tokens so far, and their block's hash."""

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

_LONGEST_MS = 1e18  # fits 64 bits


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
    engine_tokens: int = 0
    """Its hit in the engine's own prefix cache."""
    bytes_per_token: float = 0.0
    """What one of its ranks moves for a token, since ranks move theirs side by side."""
    speeds: Speeds = field(default_factory=Speeds)
    prefix: Prefix = ()
    """The prompt in its namespace, at the blocks that `recent.sample_blocks` names."""


class Candidates(NamedTuple):
    """Many of them, with a column for each field of `Candidate`."""

    names: Sequence[str]
    queued_tokens: Sequence[int | None]
    cached_tokens: Integers
    pool_tokens: Integers
    host_tokens: Integers
    engine_tokens: Integers
    bytes_per_token: Floats
    prefill_tokens_per_s: Floats
    link_bytes_per_s: Floats
    host_bytes_per_s: Floats | float
    prefix_numbers: Integers
    """Each one's place in `prefixes`."""
    prefixes: Sequence[Prefix]

    @classmethod
    def of(cls, rows: Sequence[Candidate]) -> Self:
        """Candidates of one namespace should share one `prefix` object, which is then read once."""
        speeds = [each.speeds for each in rows]
        prefixes = {id(each.prefix): each.prefix for each in rows}
        numbers = {key: number for number, key in enumerate(prefixes)}
        return cls(
            names=[each.name for each in rows],
            queued_tokens=[each.queued_tokens for each in rows],
            cached_tokens=np.array([each.cached_tokens for each in rows]),
            pool_tokens=np.array([each.pool_tokens for each in rows]),
            host_tokens=np.array([each.host_tokens for each in rows]),
            engine_tokens=np.array([each.engine_tokens for each in rows]),
            bytes_per_token=np.array([each.bytes_per_token for each in rows], float),
            prefill_tokens_per_s=np.array([each.prefill_tokens_per_s for each in speeds], float),
            link_bytes_per_s=np.array([each.link_bytes_per_s for each in speeds], float),
            host_bytes_per_s=np.array([each.host_bytes_per_s for each in speeds], float),
            prefix_numbers=np.array([numbers[id(each.prefix)] for each in rows]),
            prefixes=list(prefixes.values()),
        )


class Estimate(NamedTuple):
    name: str
    queued_tokens: int
    local_tokens: int
    """In the engine's own cache, its pool or its host tier, or about to be."""
    engine_tokens: int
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


class Estimates(NamedTuple):
    """Many of them, with a column for each field of `Estimate`."""

    names: NDArray[np.object_]
    queued_tokens: NDArray[np.object_]
    """Python's integers, since a caller's load may be of any size."""
    local_tokens: Integers
    engine_tokens: Integers
    pulled_tokens: Integers
    computed_tokens: Integers
    queue_s: Floats
    transfer_s: Floats
    prefill_s: Floats
    repeated_s: Floats

    @property
    def ttft_s(self) -> Floats:
        return self.queue_s + self.transfer_s + self.prefill_s

    @property
    def cost_s(self) -> Floats:
        """What workers are ranked by. Repeated work counts twice: it delays later requests too."""
        return self.ttft_s + self.repeated_s

    def row(self, number: int) -> Estimate:
        return Estimate._make(column.item(number) for column in self)

    def rows(self) -> list[Estimate]:
        return list(map(Estimate, *(column.tolist() for column in self)))

    def explanations(self) -> list[str]:
        times = [self.ttft_s, self.queue_s, self.transfer_s, self.prefill_s, self.repeated_s]
        ms = np.minimum(np.rint(np.array(times) * 1000), _LONGEST_MS).astype(np.int64)
        tokens = self.local_tokens, self.engine_tokens, self.pulled_tokens, self.computed_tokens
        # -1 stands for no repeated work, since a little of it rounds to 0.
        ms[-1, self.repeated_s == 0] = -1
        total_ms, queue_ms, *work_ms = ms.tolist()
        works = map(_describe_work, *(column.tolist() for column in tokens), *work_ms)
        return [
            f"first token in {total} ms: {queue} ms behind {queued} queued tokens, {work}"
            for total, queue, queued, work in zip(
                total_ms, queue_ms, self.queued_tokens.tolist(), works, strict=True
            )
        ]


def estimate(
    prompt_tokens: int,
    candidates: Candidates,
    queued_tokens: Sequence[int],
    coming_here: Integers,
    coming_anywhere: Integers,
) -> Estimates:
    """The `coming` tokens are the longest prefix shared with requests that were just routed."""
    bytes_per_token, link_speed = candidates.bytes_per_token, candidates.link_bytes_per_s
    prefill_speed = candidates.prefill_tokens_per_s
    in_engine = np.minimum(candidates.engine_tokens, prompt_tokens)
    held = np.maximum(candidates.pool_tokens + candidates.host_tokens, in_engine)
    from_host = held - np.maximum(candidates.pool_tokens, in_engine)
    local = np.minimum(np.maximum(held, coming_here), prompt_tokens)
    remote = np.maximum(np.minimum(candidates.cached_tokens, prompt_tokens) - local, 0)
    pulled = remote * (remote * bytes_per_token / link_speed < remote / prefill_speed)
    computed = prompt_tokens - local - pulled
    repeated = np.maximum(np.minimum(coming_anywhere, prompt_tokens) - local - remote, 0)
    return Estimates(
        names=np.array(candidates.names, object),
        queued_tokens=np.array(queued_tokens, object),
        local_tokens=local,
        engine_tokens=in_engine,
        pulled_tokens=pulled,
        computed_tokens=computed,
        queue_s=np.array(queued_tokens, float) / prefill_speed,
        transfer_s=bytes_per_token
        * (from_host / candidates.host_bytes_per_s + pulled / link_speed),
        prefill_s=computed / prefill_speed,
        repeated_s=repeated / prefill_speed,
    )


@lru_cache(maxsize=256)  # most workers of a large fleet differ only in their queues
def _describe_work(
    local: int,
    engine: int,
    pulled: int,
    computed: int,
    load_ms: int,
    prefill_ms: int,
    again_ms: int,
) -> str:
    text = (
        f"{load_ms} ms to load {local} local tokens and {pulled} from peers or disks, "
        f"{prefill_ms} ms to compute {computed}"
    )
    if again_ms >= 0:
        text += f", of which {again_ms} ms repeat a request just routed elsewhere"
    if engine:
        text += f"; {engine} of the local tokens are in the engine's own cache"
    return text
