"""A writer's own copy of its entries, and which of them the index has yet to hear of.

An entry's *name* is its tier, its slice tag and its key. So the index can be given everything
again without a look at the shard's store.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from kvcluster.index.entries import (
    EMPTY_SLOT,
    HAS_SINGLES,
    NO_SINGLES,
    SINGLE_KEY_BYTES,
    SLOT_BYTES,
    SLOTS_BYTES,
)
from kvcluster.index.interface import TierKind, Write
from kvcluster.keys.ranks import SLICE_TAG_BYTES
from kvcluster.keys.runs import RUN_ID_BYTES

_SLOT_AT = SLICE_TAG_BYTES + RUN_ID_BYTES
_HASH_AT = _SLOT_AT + 1
_KEY_AT = 1 + SLICE_TAG_BYTES
_SINGLE_NAME_BYTES = _KEY_AT + SINGLE_KEY_BYTES
_NO_SLOTS = bytes(SLOTS_BYTES)


@dataclass(slots=True)
class _Run:
    slots: bytearray = field(default_factory=lambda: bytearray(SLOTS_BYTES))
    num_singles: int = 0


class _Singles:
    """A set of their names, packed, since short prompts under one system prompt are all singles."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def __contains__(self, name: bytes) -> bool:
        return name in self._buckets.get(hash(name) % 4096, b"")

    def __iter__(self) -> Iterator[bytes]:
        """The set may change meanwhile."""
        for packed in map(bytes, list(self._buckets.values())):
            for at in range(0, len(packed), _SINGLE_NAME_BYTES):
                yield packed[at : at + _SINGLE_NAME_BYTES]

    def add(self, name: bytes) -> None:
        self._buckets[hash(name) % 4096] += name

    def remove(self, name: bytes) -> None:
        bucket = self._buckets[hash(name) % 4096]
        del bucket[(at := bucket.index(name)) : at + _SINGLE_NAME_BYTES]


class RunTable:
    """One thread uses it."""

    def __init__(self) -> None:
        self._runs: dict[bytes, _Run] = {}
        self._singles = _Singles()
        self._grown: OrderedDict[bytes, bool] = OrderedDict()
        self._shrunk: OrderedDict[bytes, bool] = OrderedDict()
        """The unsent entries, each with whether the index may have it. One that comes and goes
        cancels out, which bounds them while the index is down."""
        self._to_repeat: Iterator[bytes] = iter(())

    @property
    def has_additions(self) -> bool:
        return bool(self._grown)

    def note(self, tier: TierKind, page_keys: Iterable[bytes], *, is_stored: bool) -> None:
        by_run, kind = defaultdict[bytes, list[bytes]](list), bytes([tier])
        for key in page_keys:
            by_run[key[:_SLOT_AT]].append(key)
        for run, keys in by_run.items():
            (self._add if is_stored else self._remove)(kind + run, keys)

    def forget(self, tier: TierKind, tag: bytes) -> None:
        kind = bytes([tier]) + tag
        for name in [each for each in self._runs if each.startswith(kind)]:
            del self._runs[name]
            self._note_shrunk(name, is_gone=True)
        for name in (each for each in self._singles if each.startswith(kind)):
            self._singles.remove(name)
            self._note_shrunk(name, is_gone=True)

    def repeat_all(self) -> None:
        """Has every entry sent again, after those that have changed."""
        runs = reversed(list(self._runs))
        self._to_repeat = (name for names in (runs, self._singles) for name in names)

    def take(self, writer: bytes, limit: int, *, only_removals: bool = False) -> list[Write]:
        """Additions come first, since saves wait for them. `put_back` those that fail."""
        if only_removals:
            gone = (name for name in self._shrunk if self._value(name) is None)
            names = list(islice(gone, limit))
        else:
            names = list(islice(self._grown, limit))
            names += islice(self._shrunk, limit - len(names))
            names += islice(self._to_repeat, limit - len(names))
        for name in names:
            self._grown.pop(name, None)
            self._shrunk.pop(name, None)
        return [Write(name[_KEY_AT:], writer + name[:_KEY_AT], self._value(name)) for name in names]

    def put_back(self, writes: Iterable[Write]) -> None:
        for key, its_field, value in writes:
            (self._shrunk if value is None else self._grown)[its_field[-_KEY_AT:] + key] = True

    def _add(self, name: bytes, keys: list[bytes]) -> None:
        self._note_grown(name, is_new=name not in self._runs)
        run = self._runs.get(name) or self._runs.setdefault(name, _Run())
        slots = run.slots
        for key in keys:
            at, start = SLOT_BYTES * key[_SLOT_AT], key[_HASH_AT : _HASH_AT + SLOT_BYTES]
            found = slots[at : at + SLOT_BYTES]
            if found == start or (run.num_singles and _single_name(name, key) in self._singles):
                continue
            if found == EMPTY_SLOT:
                slots[at : at + SLOT_BYTES] = start
            else:
                run.num_singles += 1
                self._singles.add(single := _single_name(name, key))
                self._note_grown(single, is_new=True)

    def _remove(self, name: bytes, keys: list[bytes]) -> None:
        if (run := self._runs.get(name)) is None:
            return
        slots = run.slots
        for key in keys:
            at = SLOT_BYTES * key[_SLOT_AT]
            if slots[at : at + SLOT_BYTES] == key[_HASH_AT : _HASH_AT + SLOT_BYTES]:
                slots[at : at + SLOT_BYTES] = EMPTY_SLOT
            elif (single := _single_name(name, key)) in self._singles:
                run.num_singles -= 1
                self._singles.remove(single)
                self._note_shrunk(single, is_gone=True)
        if is_gone := not run.num_singles and slots == _NO_SLOTS:
            del self._runs[name]
        self._note_shrunk(name, is_gone=is_gone)

    def _note_grown(self, name: bytes, *, is_new: bool) -> None:
        self._grown.setdefault(name, self._shrunk.pop(name, not is_new))

    def _note_shrunk(self, name: bytes, *, is_gone: bool) -> None:
        if (is_gone or name not in self._grown) and self._grown.pop(name, True):
            self._shrunk[name] = True

    def _value(self, name: bytes) -> bytes | None:
        if len(name) == _SINGLE_NAME_BYTES:
            return b"" if name in self._singles else None
        if (run := self._runs.get(name)) is None:
            return None
        return bytes(run.slots) + (HAS_SINGLES if run.num_singles else NO_SINGLES)


def _single_name(run_name: bytes, key: bytes) -> bytes:
    return run_name[:_KEY_AT] + key[_HASH_AT : _HASH_AT + SINGLE_KEY_BYTES]
