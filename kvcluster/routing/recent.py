"""Requests just routed, which neither the index nor a scheduler's loads show yet."""

from collections import OrderedDict
from dataclasses import dataclass

from kvcluster.routing.cost import Candidate, Estimate, Prefix

_GRACE_S = 5.0  # for the request to arrive, and its pages to reach the index
_MAX_POINTS = 1 << 16
_MAX_WORKERS = 1 << 12


def sample_blocks(num_blocks: int) -> list[int]:
    """Blocks about 6% apart, and the last, so that any shared prefix ends near one of them."""
    blocks, block = [], 0
    while block < num_blocks - 1:
        blocks.append(block)
        block += 1 + block // 16
    return [*blocks, num_blocks - 1] if num_blocks > 0 else []


@dataclass(slots=True)
class _Backlog:
    reported_tokens: int | None = None
    clears_at: float = 0.0
    turn: int = 0


class RecentRoutes:
    """It takes no lock: `Router` does."""

    def __init__(self) -> None:
        self._backlogs: OrderedDict[str, _Backlog] = OrderedDict()
        self._coming: OrderedDict[bytes, dict[str, float]] = OrderedDict()
        self._turn = 0

    def queued_tokens(self, candidate: Candidate, now: float) -> int:
        """The reported load, and what is left of the work routed since that figure last changed."""
        backlog = self._backlogs.get(candidate.name)
        if backlog is None:
            return candidate.queued_tokens or 0
        if candidate.queued_tokens not in (None, backlog.reported_tokens):
            backlog.reported_tokens, backlog.clears_at = candidate.queued_tokens, now
        left = max(0.0, backlog.clears_at - now) * candidate.speeds.prefill_tokens_per_s
        return (candidate.queued_tokens or 0) + round(left)

    def last_turn(self, name: str) -> int:
        return backlog.turn if (backlog := self._backlogs.get(name)) else 0

    def coming(self, prefix: Prefix, now: float) -> dict[str, int]:
        """By worker, how many tokens of this prompt it is about to hold."""
        tokens: dict[str, int] = {}
        for num_tokens, block_hash in prefix:
            for name, until in self._coming.get(block_hash, {}).items():
                if until > now:
                    tokens[name] = num_tokens
        return tokens

    def add(self, candidate: Candidate, chosen: Estimate, now: float) -> None:
        name = candidate.name
        backlog = self._backlogs.pop(name, None) or _Backlog(candidate.queued_tokens, now)
        self._turn += 1
        backlog.clears_at, backlog.turn = max(backlog.clears_at, now) + chosen.prefill_s, self._turn
        self._backlogs[name] = backlog
        if len(self._backlogs) > _MAX_WORKERS:
            self._backlogs.popitem(last=False)
        until = now + chosen.ttft_s + _GRACE_S
        for _, block_hash in candidate.prefix:
            others = self._coming.pop(block_hash, {}).items()
            self._coming[block_hash] = {n: at for n, at in others if at > now} | {name: until}
        while self._coming and (
            len(self._coming) > _MAX_POINTS or max(next(iter(self._coming.values())).values()) < now
        ):
            self._coming.popitem(last=False)
