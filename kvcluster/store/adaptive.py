"""An eviction policy that learns from the cluster's own traffic how long to keep what.

It sorts each saved page into a kind, watches how soon pages of each kind come again, whether or
not they were still cached, and grants each kind the time that earns the most hits.

    | shared: other chains have it too | seen: an earlier turn had it | new |

A shared page's kind is how many chains have had it. Any other's is how many turns came before,
how much the chain adds, and whether the page is among that. No kind is favoured in advance.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from kvcluster.store.history import History, Mark
from kvcluster.store.retention import best_retention

_TURN_STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_SHARES, _TURNS, _SIZES = 6, len(_TURN_STEPS) + 1, 6
_FAMILY_OF = np.array(
    [0] * _SHARES + [1 + n // _SIZES for n in range(2 * _TURNS * _SIZES)], dtype=np.intp
)
_MIN_MARKS = 512  # with fewer, every page is granted nothing, which is LRU
_MAX_MARKS_BETWEEN_FITS = 2048


class Adaptive:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._history = History()
        self._granted_s = [0.0] * len(_FAMILY_OF)
        self._fit_at = _MIN_MARKS

    def saved(self, keys: Sequence[bytes], num_found: int) -> Sequence[float]:
        history = self._history
        names = list(map(xxh3_64_intdigest, keys))
        slots = enumerate(map(history.waiting.get, names))
        known = {at: history.mark(slot) for at, slot in slots if slot is not None}
        deepest = max(known, default=-1)
        continues = any(mark.is_end and mark.kind >= _SHARES for mark in known.values())
        turn = known[deepest].uses + 1 if continues else 0
        num_seen = max(deepest + 1, num_found)
        size = min((len(keys) - num_seen).bit_length() // 2, _SIZES - 1)
        seen_kind = _SHARES + 2 * bisect_right(_TURN_STEPS, turn) * _SIZES + size

        marks: list[Mark] = []
        granted: list[float] = []
        for at in _positions(len(keys), num_seen):
            uses = known.pop(at).uses + 1 if at in known else int(at < num_seen)
            if uses > turn:
                kind = min(uses.bit_length(), _SHARES) - 1
            else:
                kind = seen_kind if at < num_seen else seen_kind + _SIZES
            pages = at + 1 - len(granted)
            marks.append(
                Mark(names[at], pages, kind, min(max(uses, turn), 255), at == len(keys) - 1)
            )
            granted += [self._granted_s[kind]] * pages
        marks += [mark._replace(pages=0) for mark in known.values()]
        history.add(marks, self._clock())
        return granted

    def loaded(self) -> float:
        # The save that usually follows can only add to it, so this is the least for a reuse.
        return min(self._granted_s[:_SHARES])

    def news(self) -> bytes:
        return self._history.news(self._clock())

    def hear(self, news: Sequence[bytes], capacity_pages: float) -> None:
        history, now = self._history, self._clock()
        history.hear(news, now, len(_FAMILY_OF))
        if history.num_marks < self._fit_at:
            return
        self._fit_at = history.num_marks + min(history.num_marks // 8, _MAX_MARKS_BETWEEN_FITS)
        kinds, pages, ages, reused, span_s = history.samples(now)
        budget = capacity_pages * span_s
        self._granted_s = best_retention(kinds, pages, ages, reused, _FAMILY_OF, budget).tolist()


def _positions(length: int, num_seen: int) -> list[int]:
    """Dense near both ends, where chains mostly part, and where this one parted from the rest."""
    powers = [1 << bit for bit in range(length.bit_length())]
    counts = {*powers, *(length - each for each in powers[::2]), num_seen, length}
    return sorted(count - 1 for count in counts if count > 0)
