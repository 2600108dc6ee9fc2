"""An eviction policy that learns from the cluster's own traffic how long to keep what.

It sorts each saved page into a kind, watches how soon pages of each kind come again, whether or
not they were still cached, and grants each kind the time that earns the most hits.

    | shared: other chains have it too | seen: an earlier turn had it | new |

A shared page's kind is how many chains have had it. Any other's is how many turns came before,
how much the chain adds, and whether the page is among that. No kind is favoured in advance.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from kvcluster.keys.ranks import group_of
from kvcluster.store.eviction.history import History, Mark
from kvcluster.store.eviction.retention import best_retention
from kvcluster.store.records import Grant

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

    def saved(self, keys: Sequence[bytes], num_found: int) -> Grant:
        if not keys:
            return Grant([], 0)
        history = self._history
        names = list(map(xxh3_64_intdigest, keys))
        slots = enumerate(map(history.waiting.get, names))
        known = {at: history.mark(slot) for at, slot in slots if slot is not None}
        num_seen = max(max(known, default=-1) + 1, num_found)
        ends = [mark for mark in known.values() if mark.is_end and mark.kind >= _SHARES]
        turn = ends[-1].uses + 1 if ends else 0
        shared = [at for at, mark in known.items() if mark.kind < _SHARES]
        num_shared = max(shared, default=-1) + 1 if turn else num_seen
        size = min((len(keys) - num_seen).bit_length() // 2, _SIZES - 1)
        seen_kind = _SHARES + 2 * bisect_right(_TURN_STEPS, turn) * _SIZES + size
        # A later turn has this page, but not a window's tail or a state that follows it.
        end = next(n for n in range(len(keys), 0, -1) if group_of(keys[n - 1]) == group_of(keys[0]))

        marks: list[Mark] = []
        granted: list[float] = []
        most_s = self._granted_s[seen_kind] if turn else math.inf  # or a tail would hold its prefix
        for at in _positions(len(keys), num_shared, num_seen, end):
            earlier = known.pop(at, None)
            if at < num_shared:
                uses = earlier.uses + 1 if earlier and earlier.kind < _SHARES else 1
                kind = min(uses.bit_length(), _SHARES) - 1
                seconds = self._granted_s[kind]
            else:
                uses, kind = turn, seen_kind if at < num_seen else seen_kind + _SIZES
                seconds = min(self._granted_s[kind], most_s)
            pages = at + 1 - len(granted)
            marks.append(Mark(names[at], pages, kind, min(uses, 255), at + 1 == end))
            granted += [seconds] * pages
        marks += [mark._replace(pages=0) for mark in known.values()]
        history.add(marks, self._clock())
        return Grant(granted, num_shared)

    def loaded(self) -> float:
        # The save that usually follows can only add to it, so this is the least for a reuse.
        return min(self._granted_s[:_SHARES])

    def recent_saves(self, span_s: float) -> bytes:
        return self._history.recent_saves(self._clock(), span_s)

    def hear(self, recent_saves: Sequence[bytes], capacity_pages: float) -> None:
        history, now = self._history, self._clock()
        history.hear(recent_saves, now, len(_FAMILY_OF))
        if history.num_marks < self._fit_at:
            return
        self._fit_at = history.num_marks + min(history.num_marks // 8, _MAX_MARKS_BETWEEN_FITS)
        kinds, pages, ages, reused, span_s = history.samples(now)
        granted = best_retention(kinds, pages, ages, reused, _FAMILY_OF, capacity_pages, span_s)
        self._granted_s = granted.tolist()


def _positions(length: int, *borders: int) -> list[int]:
    """Dense near both ends, where chains mostly part, and at this one's own borders."""
    powers = [1 << bit for bit in range(length.bit_length())]
    counts = {*powers, *(length - each for each in powers[::2]), *borders, length}
    return sorted(count - 1 for count in counts if count > 0)
