"""An eviction policy that learns from the traffic which pages are likely to come again.

It is LRU, except that a page counts as older by a penalty for its kind:

    penalty = _PATIENCE * the median time to a reuse * ln(the best kind's chance / its own chance)

If the chance of a hit falls exponentially with a page's age, this evicts the page whose chance is
the least. That order is the same at every capacity, so the policy does not know the capacity.

    | shared: other chains have it too | its own: from earlier turns, then new |

A shared page's kind is how many chains have had it. Any other's is how many turns came before, and
how much the request adds. No kind is favoured in advance.
"""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from kvcluster.keys.ranks import group_of
from kvcluster.store.eviction.history import SAME_REQUEST_S, UNMARKED, History, Mark
from kvcluster.store.records import Rating

_ROWS, _COLUMNS = 6, 6
"""The table of kinds. Row 0 is shared pages, by their uses. The others are turns, by size."""
_PATIENCE = 4.0
_MAX_FORKS = 8
_PRIOR_MARKS = 30  # a chain leaves about ten, so this is three chains
_LEAST_CHANCE = 0.01
_MARKS_BETWEEN_FITS = 512
_FADING_MARKS = 1 << 15


class Adaptive:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.max_penalty_s = 0.0
        self._clock = clock
        self._history = History(_ROWS * _COLUMNS)
        self._penalties_s = [0.0] * (_ROWS * _COLUMNS)
        self._fitted_at = 0

    def rate(self, keys: Sequence[bytes], num_found: int) -> Rating:
        return self._mark(keys, num_found)[0]

    def saved(self, keys: Sequence[bytes], num_found: int) -> Rating:
        rating, marks = self._mark(keys, num_found)
        self._history.add(marks)
        self._fit()
        return rating

    def recent_saves(self, span_s: float) -> bytes:
        return self._history.recent_saves(self._clock(), span_s)

    def hear(self, recent_saves: Sequence[bytes]) -> None:
        self._history.hear(recent_saves, self._clock())
        self._fit()

    def _mark(self, keys: Sequence[bytes], num_found: int) -> tuple[Rating, list[tuple[int, Mark]]]:
        """Returns a chain's rating and its marks, each with its page's name. It changes nothing."""
        if not keys:
            return Rating([], 0), []
        now, names = self._clock(), list(map(xxh3_64_intdigest, keys))
        known = self._history.find(names)
        num_shared = num_seen = max(max(known, default=-1) + 1, num_found)
        turn, added, is_new_request = 0, len(keys) - num_seen, True
        if ends := [mark for mark in known.values() if mark.added and mark.kind >= _COLUMNS]:
            is_new_request = now - ends[-1].at >= SAME_REQUEST_S
            turn = ends[-1].uses + is_new_request
            added += 0 if is_new_request else ends[-1].added
            num_shared = max((at + 1 for at, m in known.items() if m.kind < _COLUMNS), default=0)
        row = min(1 + turn.bit_length(), _ROWS - 1)
        own_kind = row * _COLUMNS + min(added.bit_length() // 2, _COLUMNS - 1)
        # A later turn has this page, but not a window's tail or a state that follows it.
        end = next(n for n in range(len(keys), 0, -1) if group_of(keys[n - 1]) == group_of(keys[0]))

        # Forks stay marked, or a later turn of another branch would take shared pages for its own.
        forks = [at + 1 for at, mark in known.items() if mark.added and mark.kind < _COLUMNS]
        forks = [*forks[-_MAX_FORKS:], num_shared]

        marks: list[tuple[int, Mark]] = []
        penalties_s: list[float] = []
        for at in _positions(len(keys), *forks, num_seen, end):
            earlier, uses, kind = known.pop(at, None), turn, own_kind
            if at < num_shared:
                uses = earlier.uses + is_new_request if earlier and earlier.kind < _COLUMNS else 1
                kind = min(max(uses, 1).bit_length(), _COLUMNS) - 1
            at_end = min(max(added, 1), 0xFFFF) if at + 1 == end else int(at + 1 in forks)
            marks.append((names[at], Mark(now, kind, min(uses, 0xFF), at_end)))
            penalties_s += [self._penalties_s[kind]] * (at + 1 - len(penalties_s))
        marks += [(names[at], Mark(now, UNMARKED, 0, 0)) for at in known]
        return Rating(penalties_s, num_shared), marks

    def _fit(self) -> None:
        history = self._history
        if (num_new := history.num_marks - self._fitted_at) < _MARKS_BETWEEN_FITS:
            return
        self._fitted_at = history.num_marks
        if history.gaps_s:
            chances = _chances(history.reused, history.marked)
            scale_s, best = _PATIENCE * statistics.median(history.gaps_s), max(chances)
            self._penalties_s = [scale_s * math.log(best / chance) for chance in chances]
            self.max_penalty_s = max(self._penalties_s)
        history.fade(math.exp(-num_new / _FADING_MARKS))


def _chances(reused: Sequence[float], marked: Sequence[float]) -> list[float]:
    """Returns each kind's chance of a reuse. A kind with few marks is taken to be like its row,
    and such a row to be like the whole table."""
    hits = np.reshape(reused, (_ROWS, _COLUMNS))
    tries = np.maximum(np.reshape(marked, hits.shape), hits)  # a mark fades before it is reused
    chance = np.zeros(1)
    for axis in ((0, 1), (1,), ()):
        some_hits, some_tries = (each.sum(axis, keepdims=True) for each in (hits, tries))
        chance = (some_hits + _PRIOR_MARKS * chance) / (some_tries + _PRIOR_MARKS)
    return list(map(float, np.maximum(chance, _LEAST_CHANCE).flat))


def _positions(length: int, *borders: int) -> list[int]:
    """Dense near both ends, where chains mostly part, and at this one's own borders."""
    powers = [1 << bit for bit in range(length.bit_length())]
    counts = {*powers, *(length - each for each in powers[::2]), *borders, length}
    return sorted(count - 1 for count in counts if count > 0)
