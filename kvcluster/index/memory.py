"""The index in one process's memory, for a machine without Redis."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace

from kvcluster.index.interface import Changes, Probe, Scanned, Write
from kvcluster.protocol.records import ShardRecord, ShardStats


class MemoryMembership:
    """One machine has few shards, so a reader that has missed a change is given them all."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.epoch = b""
        self._clock = clock
        self._lock = threading.RLock()
        self._shards: dict[str, tuple[ShardRecord, float]] = {}
        """Each with the time at which it lapses."""

    def join(self, record: ShardRecord, ttl_s: float) -> bool:
        with self._lock:
            live = self._live().get(record.name)
            if live and live.started_at > record.started_at:
                return False
            if not live or live.fingerprint() != record.fingerprint():
                self.epoch = os.urandom(8)
            self._shards[record.name] = record, self._clock() + ttl_s
            return True

    def heartbeat(self, record: ShardRecord, ttl_s: float) -> bool:
        with self._lock:
            live = self._live().get(record.name)
            is_same = live and (live.incarnation, live.term) == (record.incarnation, record.term)
            return bool(is_same) and self.join(record, ttl_s)

    def withdraw(self, shard: str, incarnation: bytes) -> None:
        with self._lock:
            if (live := self._live().get(shard)) and live.incarnation == incarnation:
                del self._shards[shard]
                self.epoch = os.urandom(8)

    def changes(self, epoch: bytes) -> Changes:
        with self._lock:
            live, now = self._live().values(), self._clock()
            shards = [] if epoch == self.epoch else [replace(each, stats=None) for each in live]
            valid_s = min((until - now for _, until in self._shards.values()), default=0.0)
            return Changes(self.epoch, epoch != self.epoch, shards, [], valid_s)

    def stats(self, shards: list[str]) -> list[ShardStats | None]:
        with self._lock:
            live = self._live()
            return [live[name].stats if name in live else None for name in shards]

    def _live(self) -> dict[str, ShardRecord]:
        for name, (_, until) in list(self._shards.items()):
            if until <= self._clock():
                del self._shards[name]
                self.epoch = os.urandom(8)
        return {name: record for name, (record, _) in self._shards.items()}


class MemoryBlocks:
    """It loses nothing unless the membership goes with it, which every heartbeat then shows."""

    def __init__(self, membership: MemoryMembership) -> None:
        self._membership = membership
        self._lock = threading.Lock()
        self._values: dict[bytes, dict[bytes, bytes]] = {}

    def read(self, keys: list[bytes], only: dict[int, list[bytes]]) -> Probe:
        with self._lock:
            values = [dict(self._values.get(key, ())) for key in keys]
        for at, fields in only.items():
            values[at] = {field: values[at][field] for field in fields if field in values[at]}
        return Probe(self._membership.epoch, values)

    def write(self, writer: bytes, writes: list[Write]) -> bool:
        with self._lock:
            for key, field, value in writes:
                values = self._values.setdefault(key, {})
                if value is None:
                    values.pop(field, None)
                else:
                    values[field] = value
                if not values:
                    del self._values[key]
        return True

    def is_intact(self, writer: bytes) -> bool:
        return True

    def scan(self, cursor: bytes) -> Scanned:
        with self._lock:
            return Scanned(b"", {key: list(values) for key, values in self._values.items()})

    def remove(self, fields: dict[bytes, list[bytes]]) -> None:
        self.write(b"", [Write(key, each, None) for key in fields for each in fields[key]])
