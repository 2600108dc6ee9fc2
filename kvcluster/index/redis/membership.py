"""A deployment's membership in Redis. membership.lua describes the keys."""

import contextlib
from dataclasses import replace
from importlib.resources import files
from typing import Any

import msgspec
import redis
from redis.exceptions import NoPermissionError

from kvcluster.errors import UnavailableError
from kvcluster.index.entries import KEEP_S, writer_of
from kvcluster.index.interface import Changes
from kvcluster.index.redis.names import DEPLOYMENTS, FIRST_FORMAT_DEPLOYMENTS, membership_key
from kvcluster.index.redis.server import RedisServer, Script
from kvcluster.protocol.records import ShardRecord, ShardStats, decode_record

_SOURCE = files("kvcluster.index.redis").joinpath("membership.lua").read_text()
# A full Redis refuses new entries. Heartbeats go on, so that what it has can still be found.
_WRITING = Script.of(f"#!lua flags=allow-oom\n{_SOURCE}")
_READING = Script.of(f"#!lua flags=no-writes\n{_SOURCE}", is_read_only=True)
_STATS: "msgspec.json.Decoder[ShardStats | None]" = msgspec.json.Decoder(ShardStats | None)
_BEATS_PER_NAMING = 60


class RedisMembership:
    def __init__(self, server: RedisServer, deployment: str) -> None:
        self._server = server
        self._deployment = deployment
        names = ("records", "stats", "lives", "expiry", "changes")
        self._keys = [membership_key(deployment, name) for name in names]
        self._sent: dict[str, str] = {}
        """By shard, the fingerprint of the record that Redis is known to have."""
        self._num_beats = 0

    def join(self, record: ShardRecord, ttl_s: float) -> bool:
        self._sent.pop(record.name, None)
        self._name_the_deployment()
        return self._beat("join", record, ttl_s)

    def heartbeat(self, record: ShardRecord, ttl_s: float) -> bool:
        is_live = self._beat("heartbeat", record, ttl_s)
        self._num_beats += 1
        if self._num_beats % _BEATS_PER_NAMING == 0 or ttl_s * _BEATS_PER_NAMING > KEEP_S:
            with contextlib.suppress(UnavailableError):  # the names may be on another primary
                self._name_the_deployment()
        return is_live

    def withdraw(self, shard: str, incarnation: bytes) -> None:
        self._server.evaluate(_WRITING, self._keys, "withdraw", shard, incarnation)

    def changes(self, epoch: bytes) -> Changes:
        answer = self._server.evaluate(_READING, self._keys, "changes", epoch)
        latest, is_whole, records, gone, valid_ms = answer
        shards, names = list(map(decode_record, records)), [name.decode() for name in gone]
        return Changes(latest, bool(is_whole), shards, names, valid_ms / 1000)

    def stats(self, shards: list[str]) -> list[ShardStats | None]:
        [found] = self._server.run([("HMGET", self._keys[1], *shards)])
        return [_STATS.decode(each) if each else None for each in found]

    def forget(self) -> None:
        """Removes its keys, which is for a deployment that has stopped."""
        self._server.run([("UNLINK", *self._keys), ("SREM", DEPLOYMENTS, self._deployment)])

    def _beat(self, step: str, record: ShardRecord, ttl_s: float) -> bool:
        fingerprint = record.fingerprint()
        is_known = self._sent.pop(record.name, None) == fingerprint
        arguments: tuple[Any, ...] = (
            *(record.name, writer_of(record), record.started_at, fingerprint),
            b"" if is_known else msgspec.json.encode(replace(record, stats=None)),
            *(msgspec.json.encode(record.stats), round(ttl_s * 1000), KEEP_S),
        )
        # Another primary may be the silent one, and then the whole fleet would lapse.
        reply = self._server.evaluate(_WRITING, self._keys, step, *arguments, skips_breaker=True)
        if is_live := bool(reply):
            self._sent[record.name] = fingerprint
        return is_live

    def _name_the_deployment(self) -> None:
        commands = [("SADD", DEPLOYMENTS, self._deployment), ("EXPIRE", DEPLOYMENTS, KEEP_S)]
        self._server.run(commands, allowed=redis.OutOfMemoryError)


def live_deployments(server: RedisServer) -> list[str]:
    names = sorted(name.decode() for name in server.run([("SMEMBERS", DEPLOYMENTS)])[0])
    return [name for name in names if RedisMembership(server, name).changes(b"").valid_s]


def earlier_deployments(server: RedisServer) -> list[str]:
    """Returns the names that are listed in the first format. Some may have died since."""
    [names] = server.run([("SMEMBERS", FIRST_FORMAT_DEPLOYMENTS)], allowed=NoPermissionError)
    return [] if isinstance(names, Exception) else sorted(name.decode() for name in names)
