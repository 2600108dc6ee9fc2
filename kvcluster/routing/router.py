"""Ranks workers for a request."""

import threading
from collections.abc import Callable, Sequence
from itertools import repeat

import numpy as np

from kvcluster.routing.cost import Candidate, Candidates, Estimate, Estimates, Integers, estimate
from kvcluster.routing.recent import RecentRoutes


class Router:
    """One for each scheduler. Safe from many threads."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._recent = RecentRoutes()
        self._lock = threading.Lock()

    def route(
        self, prompt_tokens: int, candidates: Sequence[Candidate], *, record: bool = True
    ) -> list[Estimate]:
        """As `rank`, for candidates that are described one by one."""
        if not candidates:
            return []
        return self.rank(prompt_tokens, Candidates.of(candidates), record=record).rows()

    def rank(self, prompt_tokens: int, candidates: Candidates, *, record: bool = True) -> Estimates:
        """Sorts one or more candidates, best first. `record` counts the request as sent there.

        A load from a pool is too quick to be given a time, but a hit in the engine's own cache
        needs none at all. So among equals the longest such hit leads, and the rest take turns.
        """
        names, loads = candidates.names, candidates.queued_tokens
        with self._lock:
            now, recent = self._clock(), self._recent
            speeds = candidates.prefill_tokens_per_s.tolist()
            queued, turns = recent.backlogs(names, loads, speeds, now)
            coming = self._coming(candidates, now)
            estimates = estimate(prompt_tokens, candidates, queued, *coming)
            order = np.lexsort((np.array(turns), -estimates.engine_tokens, estimates.cost_s))
            if record:
                best = int(order[0])
                prefix = candidates.prefixes[candidates.prefix_numbers[best]]
                recent.add(estimates.row(best), loads[best], prefix, now)
        return Estimates._make(column[order] for column in estimates)

    def note_load(self, name: str, queued_tokens: int) -> None:
        """A load that includes what was routed there. It may be gone again by the next `rank`."""
        with self._lock:
            self._recent.backlogs([name], [queued_tokens], [0], self._clock())

    def _coming(self, candidates: Candidates, now: float) -> tuple[Integers, Integers]:
        """For each candidate, the tokens that it is about to hold, and that any worker is."""
        coming = [self._recent.coming(prefix, now) for prefix in candidates.prefixes]
        theirs = map(coming.__getitem__, candidates.prefix_numbers.tolist())
        here = np.fromiter(map(dict.get, theirs, candidates.names, repeat(0)), np.int64)
        most = np.array([max(tokens.values(), default=0) for tokens in coming])
        return here, most[candidates.prefix_numbers]
