"""A deployment's entries in Redis: a hash for each key, written with plain commands.

A primary may lose its latest writes in a restart or a failover, and says nothing. So each batch
also raises the writer's *mark* on every primary that it goes to, and a mark that is not what the
writer left it at shows the loss.
"""

from collections import defaultdict
from dataclasses import dataclass

import redis

from kvcluster.index.entries import KEEP_S
from kvcluster.index.interface import INCARNATION_BYTES, Probe, Scanned, Write
from kvcluster.index.redis.names import membership_key, prefix_of
from kvcluster.index.redis.server import RedisServer
from kvcluster.index.redis.topology import Command


@dataclass
class _Mark:
    """What it should be. A batch that failed may or may not have raised it."""

    least: int = 0
    most: int = 0


class RedisBlocks:
    """Only one thread may write for each incarnation."""

    def __init__(self, server: RedisServer, deployment: str) -> None:
        self._server = server
        self._prefix = prefix_of(deployment, "blocks")
        self._read_epoch = "XREVRANGE", membership_key(deployment, "changes"), "+", "-", "COUNT", 1
        self._terms: dict[bytes, tuple[bytes, defaultdict[bytes, _Mark]]] = {}
        """By incarnation, its latest writer and that one's marks by key."""

    def read(self, keys: list[bytes], only: dict[int, list[bytes]]) -> Probe:
        commands: list[Command] = [("HGETALL", self._prefix + key) for key in keys]
        for at, fields in only.items():
            commands[at] = "HMGET", self._prefix + keys[at], *fields
        *values, latest = self._server.run([*commands, self._read_epoch])
        for at, fields in only.items():
            values[at] = {f: v for f, v in zip(fields, values[at], strict=True) if v is not None}
        return Probe(latest[0][0] if latest else b"", values)

    def write(self, writer: bytes, writes: list[Write]) -> bool:
        commands: list[Command] = []
        for key, field, value in writes:
            name = self._prefix + key
            if value is None:
                commands.append(("HDEL", name, field))
            else:
                commands += ("HSET", name, field, value), ("EXPIRE", name, KEEP_S)
        known, tags = self._marks_of(writer), self._server.tags_beside(commands)
        marks = {self._prefix + tag: known[self._prefix + tag] for tag in tags}
        first = len(commands)  # the marks follow the writes, so that none is copied without them
        commands += [("HINCRBY", name, writer, 1) for name in marks]
        commands += [("EXPIRE", name, KEEP_S) for name, mark in marks.items() if not mark.least]
        for mark in marks.values():
            mark.most += 1
        # A full Redis takes removals, but does not raise a mark.
        allowed = () if any(each.value is not None for each in writes) else redis.OutOfMemoryError
        counts = self._server.run(commands, allowed=allowed)[first:]
        is_intact = True
        for mark, count in zip(marks.values(), counts, strict=False):
            if isinstance(count, int):
                is_intact &= mark.least < count <= mark.most
                mark.least = mark.most = count
        return is_intact

    def is_intact(self, writer: bytes) -> bool:
        marks = self._marks_of(writer)
        commands: list[Command] = [("HGET", name, writer) for name in marks]
        counts = self._server.run([*commands, *(("EXPIRE", name, KEEP_S) for name in marks)])
        pairs = zip(marks.values(), counts, strict=False)
        return all(mark.least <= int(count or 0) <= mark.most for mark, count in pairs)

    def scan(self, cursor: bytes) -> Scanned:
        cursor, names = self._server.scan(cursor, self._prefix + b"*")
        found = zip(names, self._server.run([("HKEYS", name) for name in names]), strict=True)
        return Scanned(cursor, {name.removeprefix(self._prefix): fields for name, fields in found})

    def remove(self, fields: dict[bytes, list[bytes]]) -> None:
        self._server.run([("HDEL", self._prefix + key, *each) for key, each in fields.items()])

    def forget(self) -> None:
        """Removes all keys, which is for a deployment that has stopped."""
        cursor = None
        while cursor != b"":
            cursor, names = self._server.scan(cursor or b"", self._prefix + b"*")
            self._server.run([("UNLINK", name) for name in names])

    def _marks_of(self, writer: bytes) -> defaultdict[bytes, _Mark]:
        term = self._terms.get(incarnation := writer[:INCARNATION_BYTES])
        if term is None or term[0] != writer:
            term = self._terms[incarnation] = writer, defaultdict(_Mark)
        return term[1]
