"""Requests just routed, which neither the index nor a scheduler's loads show yet."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from kvcluster.routing.cost import Estimate, Prefix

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
        """For each point, until when each worker counts as about to hold it. Points that the same
        requests passed share one dict, so a prefix that went to every worker is read once."""
        self._turn = 0

    def backlogs(
        self, names: Sequence[str], loads: Sequence[int | None], speeds: Sequence[float], now: float
    ) -> tuple[list[int], list[int]]:
        """Returns each worker's queued tokens, and the turn at which it was last chosen.

        They are its reported load, and what is left of the work routed since that last changed.
        """
        queued, turns = [load or 0 for load in loads], [0] * len(names)
        for row, backlog in enumerate(map(self._backlogs.get, names)):
            if backlog is not None:
                turns[row], load = backlog.turn, loads[row]
                if load is not None and load != backlog.reported_tokens:
                    backlog.reported_tokens, backlog.clears_at = load, now
                elif backlog.clears_at > now:
                    queued[row] += round((backlog.clears_at - now) * speeds[row])
        return queued, turns

    def coming(self, prefix: Prefix, now: float) -> dict[str, int]:
        """By worker, how many tokens of this prompt it is about to hold."""
        tokens: dict[str, int] = {}
        last = None
        for num_tokens, block_hash in reversed(prefix):
            if (workers := self._coming.get(block_hash)) and workers is not last:
                last = workers
                tokens = {name: num_tokens for name, at in workers.items() if at > now} | tokens
        return tokens

    def add(self, chosen: Estimate, load: int | None, prefix: Prefix, now: float) -> None:
        name = chosen.name
        backlog = self._backlogs.pop(name, None) or _Backlog(load, now)
        self._turn += 1
        backlog.clears_at, backlog.turn = max(backlog.clears_at, now) + chosen.prefill_s, self._turn
        self._backlogs[name] = backlog
        if len(self._backlogs) > _MAX_WORKERS:
            self._backlogs.popitem(last=False)
        until = now + chosen.ttft_s + _GRACE_S
        last, workers = None, {name: until}
        for _, block_hash in prefix:
            if (others := self._coming.pop(block_hash, None)) is not last:
                last = others
                workers = {n: at for n, at in (others or {}).items() if at > now} | {name: until}
            self._coming[block_hash] = workers
        while self._coming and (
            len(self._coming) > _MAX_POINTS or max(next(iter(self._coming.values())).values()) < now
        ):
            self._coming.popitem(last=False)
