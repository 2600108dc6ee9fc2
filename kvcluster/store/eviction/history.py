"""What this shard and its neighbours saved lately, evicted or not, and how much of it came again.

It remembers a few marked pages of each chain.
"""

import math
import os
import struct
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SAME_REQUEST_S = 2.0
"""An engine saves a long prompt after each chunk, so a page saved again this soon is not reused."""
UNMARKED = 255
"""The kind of a mark that only reports a reuse."""

_GENERATION = 12_000
_MAX_GAPS = 8192
_MAX_NEWS = 1024
_MAX_SENDERS = 128
_HEADER = struct.Struct("<8sQ")  # the sender, and how many marks it has ever made
_ITEM = struct.Struct("<QfBBH")  # a name, then a `Mark` with an age for its time


class Mark(NamedTuple):
    at: float
    kind: int
    uses: int
    """Earlier chains that shared this page, or else turns that came before."""
    added: int
    """On a chain's last page, what its request added. It is 1 where chains fork, and else 0."""


class History:
    """Marks are kept in two generations. When the newer is full, the older is forgotten."""

    def __init__(self, num_kinds: int) -> None:
        self.num_marks = 0
        self.marked = [0.0] * num_kinds
        self.reused = [0.0] * num_kinds
        """By kind, like `marked`. Both fade, so that they follow the traffic."""
        self.gaps_s: deque[float] = deque(maxlen=_MAX_GAPS)
        """How long the latest reuses took to come."""
        self._newer: dict[int, Mark] = {}
        self._older: dict[int, Mark] = {}
        self._sender = os.urandom(8)
        self._num_own = 0
        self._own: deque[tuple[int, Mark]] = deque(maxlen=_MAX_NEWS)
        self._heard: OrderedDict[bytes, int] = OrderedDict()

    def find(self, names: Sequence[int]) -> dict[int, Mark]:
        """Returns the marks on these pages, by position."""
        marks = map(self._newer.get, names, map(self._older.get, names))
        return {position: mark for position, mark in enumerate(marks) if mark}

    def add(self, marks: Sequence[tuple[int, Mark]]) -> None:
        self._record(marks)
        self._own += marks
        self._num_own += len(marks)

    def fade(self, factor: float) -> None:
        self.marked = [count * factor for count in self.marked]
        self.reused = [count * factor for count in self.reused]

    def recent_saves(self, now: float, span_s: float) -> bytes:
        while self._own and self._own[0][1].at < now - span_s:
            self._own.popleft()
        items = (_ITEM.pack(name, now - at, *rest) for name, (at, *rest) in self._own)
        return _HEADER.pack(self._sender, self._num_own) + b"".join(items)

    def hear(self, recent_saves: Sequence[bytes], now: float) -> None:
        """News that is cut short, or of another policy, is passed over."""
        items: list[tuple[int, float, int, int, int]] = []
        for each in recent_saves:
            count, rest = divmod(len(each) - _HEADER.size, _ITEM.size)
            if count < 0 or rest:
                continue
            sender, total = _HEADER.unpack_from(each)
            heard = self._heard.pop(sender, 0)
            self._heard[sender] = max(heard, total)
            if (fresh := min(count, total - heard)) > 0 and sender != self._sender:
                items += _ITEM.iter_unpack(each[-fresh * _ITEM.size :])
        while len(self._heard) > _MAX_SENDERS:
            self._heard.popitem(last=False)
        items.sort(key=lambda item: -item[1])
        self._record(
            (name, Mark(now - age, kind, uses, added))
            for name, age, kind, uses, added in items
            if (kind < len(self.marked) or kind == UNMARKED) and 0 <= age < math.inf
        )

    def _record(self, marks: Iterable[tuple[int, Mark]]) -> None:
        last = None
        for name, mark in marks:
            if earlier := self._newer.pop(name, None) or self._older.pop(name, None):
                # A neighbour's mark may be heard after a later one.
                if (gap_s := abs(mark.at - earlier.at)) < SAME_REQUEST_S:
                    self.marked[earlier.kind] -= 1
                else:
                    self.reused[earlier.kind] += 1
                    self.gaps_s.append(gap_s)
            if mark.kind == UNMARKED:
                continue
            if len(self._newer) >= _GENERATION:
                self._older, self._newer = self._newer, {}
            self._newer[name] = last = last if last and last == mark else mark  # equals share one
            self.marked[mark.kind] += 1
            self.num_marks += 1
