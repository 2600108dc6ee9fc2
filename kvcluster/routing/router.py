"""Ranks workers for a request."""

import threading
from collections.abc import Callable, Sequence

from kvcluster.routing.cost import Candidate, Estimate, estimate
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
        """Best first; equals take turns. With `record`, the request counts as sent to the first.

        Candidates of one namespace should share one `prefix` object, which is then read once.
        """
        with self._lock:
            now, recent = self._clock(), self._recent
            prefixes = {id(each.prefix): each.prefix for each in candidates}
            coming = {key: recent.coming(prefix, now) for key, prefix in prefixes.items()}
            ranked = []
            for each in candidates:
                tokens = coming[id(each.prefix)]
                here, anywhere = tokens.get(each.name, 0), max(tokens.values(), default=0)
                queued = recent.queued_tokens(each, now)
                ranked.append((estimate(prompt_tokens, each, queued, here, anywhere), each))
            ranked.sort(key=lambda pair: (pair[0].cost_s, recent.last_turn(pair[0].name)))
            if ranked and record:
                recent.add(ranked[0][1], ranked[0][0], now)
            return [each for each, _ in ranked]
