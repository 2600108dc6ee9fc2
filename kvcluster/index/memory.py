"""The index in one process's memory, for a machine without Redis."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

from kvcluster.index.interface import Batch, Entry, Probe, Registry
from kvcluster.keys.ranks import split_key
from kvcluster.protocol.records import ShardRecord

_SWEEP_ENTRIES = 4096


@dataclass
class _Term:
    record: ShardRecord
    expires_at: float
    applied: int = 0


class MemoryIndex:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._epoch = b""
        self._terms: dict[str, _Term] = {}
        self._blocks: dict[bytes, tuple[Entry, ...]] = {}
        self._held: dict[bytes, set[tuple[bytes, Entry]]] = {}
        self._retired: set[bytes] = set()

    def heartbeat(self, record: ShardRecord, ttl_s: float) -> int | None:
        with self._lock:
            now = self._clock()
            if record.incarnation in self._retired:
                return None
            term = self._terms.get(record.name)
            if term and term.record.incarnation != record.incarnation:
                if term.expires_at > now and term.record.started_at > record.started_at:
                    return None
                self._retire(record.name)
                term = None
            if (
                not term
                or term.expires_at <= now
                or term.record.fingerprint() != record.fingerprint()
            ):
                self._epoch = os.urandom(8)
            applied = term.applied if term else 0
            self._terms[record.name] = _Term(record, now + ttl_s, applied)
            return applied

    def publish(self, shard: str, incarnation: bytes, batch: Batch) -> bool:
        with self._lock:
            term = self._current(shard, incarnation)
            if term is None or batch.number != term.applied + 1:
                return term is not None and batch.number == term.applied
            held = self._held.setdefault(incarnation, set())
            for tag, block_hash in map(split_key, batch.removed):
                entry = Entry(incarnation, tag, batch.tier)
                held.discard((block_hash, entry))
                self._remove(block_hash, entry)
            for tag, block_hash in map(split_key, batch.added):
                entry = Entry(incarnation, tag, batch.tier)
                if (block_hash, entry) not in held:
                    held.add((block_hash, entry))
                    self._blocks[block_hash] = (*self._blocks.get(block_hash, ()), entry)
            term.applied = batch.number
            return True

    def withdraw(self, shard: str, incarnation: bytes) -> None:
        with self._lock:
            if self._current(shard, incarnation):
                self._retire(shard)

    def sweep(self) -> bool:
        with self._lock:
            for name, term in list(self._terms.items()):
                if term.expires_at <= self._clock():
                    self._retire(name)
            if self._retired:
                incarnation = next(iter(self._retired))
                held = self._held.setdefault(incarnation, set())
                for _ in range(min(len(held), _SWEEP_ENTRIES)):
                    self._remove(*held.pop())
                if not held:
                    del self._held[incarnation]
                    self._retired.remove(incarnation)
            return bool(self._retired)

    def probe(self, block_hashes: list[bytes]) -> Probe:
        with self._lock:
            return Probe(self._epoch, [self._blocks.get(each, ()) for each in block_hashes])

    def registry(self) -> Registry:
        with self._lock:
            now = self._clock()
            live = [term for term in self._terms.values() if term.expires_at > now]
            valid_s = min((term.expires_at - now for term in live), default=0.0)
            return Registry(self._epoch, [term.record for term in live], valid_s)

    def _current(self, shard: str, incarnation: bytes) -> _Term | None:
        term = self._terms.get(shard)
        return term if term and term.record.incarnation == incarnation else None

    def _retire(self, shard: str) -> None:
        self._retired.add(self._terms.pop(shard).record.incarnation)
        self._epoch = os.urandom(8)

    def _remove(self, block_hash: bytes, entry: Entry) -> None:
        if others := tuple(each for each in self._blocks.pop(block_hash, ()) if each != entry):
            self._blocks[block_hash] = others
