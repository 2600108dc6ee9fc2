"""What the cluster saved lately, evicted or not: a few marked pages of each chain."""

import math
import os
import struct
from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster.store.eviction.retention import Floats

_MAX_MARKS = 1 << 15
_MAX_NEWS = 1024
_MAX_SENDERS = 4096
_HEADER = struct.Struct("<8sQ")  # the sender, and how many marks it has ever made
_ITEM = struct.Struct("<fQIBB?")  # an age, then a `Mark`
_STORED = struct.Struct("<dIBB?")  # a time, then a `Mark` without its name
_COLUMNS = np.dtype([("at", "<f8"), ("pages", "<u4"), ("kind", "u1"), ("rest", "V2")])


class Mark(NamedTuple):
    name: int
    pages: int
    """It stands for those since its chain's previous mark. With none, it only reports a reuse."""
    kind: int
    uses: int
    """Earlier chains that shared this page, or else turns that came before."""
    is_end: bool


class History:
    """A ring of the latest marks, this shard's and its peers'. Full, it takes about 4 MiB."""

    def __init__(self) -> None:
        self.num_marks = 0
        self.waiting: dict[int, int] = {}
        """The slots of marks that have not been reused, by name."""
        self._names = array("Q")
        self._marks = bytearray()
        self._reused_at = array("d")
        self._sender = os.urandom(8)
        self._num_own = 0
        self._own: deque[tuple[float, Mark]] = deque(maxlen=_MAX_NEWS)
        self._heard: OrderedDict[bytes, int] = OrderedDict()

    def mark(self, slot: int) -> Mark:
        return Mark(self._names[slot], *_STORED.unpack_from(self._marks, slot * _STORED.size)[1:])

    def add(self, marks: Sequence[Mark], now: float) -> None:
        for mark in marks:
            self._record(now, *mark)
            self._own.append((now, mark))
        self._num_own += len(marks)

    def recent_saves(self, now: float, span_s: float) -> bytes:
        while self._own and self._own[0][0] < now - span_s:
            self._own.popleft()
        items = (_ITEM.pack(now - at, *mark) for at, mark in self._own)
        return _HEADER.pack(self._sender, self._num_own) + b"".join(items)

    def hear(self, recent_saves: Sequence[bytes], now: float, num_kinds: int) -> None:
        """News that is cut short, or of another policy, is passed over."""
        items: list[tuple[float, int, int, int, int, bool]] = []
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
        items.sort(key=lambda item: -item[0])
        for age, name, pages, kind, uses, is_end in items:
            if kind < num_kinds and 0 <= age < math.inf:
                self._record(now - age, name, pages, kind, uses, is_end)

    def samples(
        self, now: float
    ) -> tuple[NDArray[np.uint8], Floats, Floats, NDArray[np.bool_], float]:
        """Kinds, pages, ages and whether reused, and the seconds over which they were made."""
        marks, reused_at = np.frombuffer(bytes(self._marks), _COLUMNS), np.array(self._reused_at)
        return (
            marks["kind"],
            marks["pages"].astype(np.float64),
            np.minimum(reused_at, now) - marks["at"],
            np.isfinite(reused_at),
            now - float(marks["at"].min()),
        )

    def _record(self, at: float, name: int, pages: int, kind: int, uses: int, is_end: bool) -> None:
        waiting, names = self.waiting, self._names
        if (earlier := waiting.pop(name, None)) is not None:
            self._reused_at[earlier] = at
        if not pages:
            return
        slot = self.num_marks % _MAX_MARKS
        if slot == len(names):
            names.append(name)
            self._reused_at.append(math.inf)
            self._marks += bytes(_STORED.size)
        elif self._reused_at[slot] == math.inf:
            del waiting[names[slot]]
        self.num_marks += 1
        waiting[name], names[slot], self._reused_at[slot] = slot, name, math.inf
        _STORED.pack_into(self._marks, slot * _STORED.size, at, pages, kind, uses, is_end)
