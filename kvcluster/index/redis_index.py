"""The index in Redis. redis_index.lua describes the keys and holds every write."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from importlib.resources import files
from typing import Any

import msgspec

from kvcluster.index.interface import INCARNATION_BYTES, Batch, Entry, Probe, Registry, TierKind
from kvcluster.index.redis_server import RedisServer
from kvcluster.keys.ranks import SLICE_TAG_BYTES
from kvcluster.protocol.records import ShardRecord, decode_record

INDEX_FORMAT_VERSION = 1
_NAMES_KEY = f"kvcluster:{INDEX_FORMAT_VERSION}:deployments"
_SCRIPT = files("kvcluster.index").joinpath("redis_index.lua").read_text()
_HASH_BYTES = 16  # enough for a hint: the owner compares the whole hash
_ENTRY_BYTES = INCARNATION_BYTES + SLICE_TAG_BYTES + 1
_SWEEP_ENTRIES = 1024


class RedisIndex:
    def __init__(self, server: RedisServer, deployment: str) -> None:
        self._server = server
        self._deployment = deployment
        self._prefix = f"kvcluster:{INDEX_FORMAT_VERSION}:{deployment}:"
        self._keys = [
            self._prefix + key for key in ("blocks", "records", "terms", "expiry", "retired")
        ]
        # A full Redis refuses new entries. All else goes on, as that is how room comes back.
        self._adding = server.client.register_script(f"#!lua\n{_SCRIPT}")
        self._keeping = server.client.register_script(f"#!lua flags=allow-oom\n{_SCRIPT}")

    def heartbeat(self, record: ShardRecord, ttl_s: float) -> int | None:
        applied: int | None = self._step(
            "heartbeat",
            record.incarnation,
            record.name,
            record.started_at,
            record.fingerprint(),
            msgspec.json.encode(record),
            round(ttl_s * 1000),
            self._deployment,
        )
        return applied

    def publish(self, shard: str, incarnation: bytes, batch: Batch) -> bool:
        changes = (
            *_changes(b"-", batch.removed, batch.tier),
            *_changes(b"+", batch.added, batch.tier),
        )
        adds = bool(batch.added)
        return bool(self._step("publish", incarnation, shard, batch.number, *changes, adds=adds))

    def withdraw(self, shard: str, incarnation: bytes) -> None:
        self._step("withdraw", incarnation, shard)

    def sweep(self) -> bool:
        # Two steps, because a script must be told each key that it touches.
        incarnation = self._step("retire_lapsed", b"")
        return bool(incarnation and self._step("purge", incarnation, _SWEEP_ENTRIES))

    def probe(self, block_hashes: list[bytes]) -> Probe:
        fields = [each[:_HASH_BYTES] for each in block_hashes]
        epoch, *values = self._server.run(b"HMGET", self._keys[0].encode(), b"epoch", *fields)
        return Probe(epoch or b"", [_entries(value) if value else () for value in values])

    def registry(self) -> Registry:
        blocks, records, _, expiry, _ = self._keys
        with self._server.guarded() as client, client.pipeline(transaction=False) as pipeline:
            # The epoch first: a change between these reads then shows at the next probe.
            pipeline.hget(blocks, "epoch")
            pipeline.hgetall(records)
            pipeline.zrange(expiry, 0, -1, withscores=True)
            pipeline.time()
            epoch, stored, expiries, (seconds, microseconds) = pipeline.execute()
        now = seconds + microseconds / 1e6
        left = {
            name: ms / 1000 - now for name, ms in expiries if ms / 1000 > now and name in stored
        }
        shards = [decode_record(stored[name]) for name in left]
        return Registry(epoch or b"", shards, min(left.values(), default=0.0))

    def forget(self) -> None:
        """Removes the deployment's last keys, once every shard is withdrawn and swept."""
        self._step("forget", b"", self._deployment)

    def _step(self, step: str, incarnation: bytes, *arguments: Any, adds: bool = False) -> Any:
        keys = [*self._keys, f"{self._prefix}held:{incarnation.hex()}", _NAMES_KEY]
        with self._server.guarded():
            script = self._adding if adds else self._keeping
            return script(keys, [step, os.urandom(8), incarnation, *arguments])


def live_deployments(server: RedisServer) -> list[str]:
    with server.guarded() as client:
        names = sorted(name.decode() for name in client.execute_command("SMEMBERS", _NAMES_KEY))
    return [name for name in names if RedisIndex(server, name).registry().shards]


def _changes(sign: bytes, keys: list[bytes], tier: TierKind) -> Iterator[bytes]:
    """As the script's `publish` takes them."""
    by_tag: defaultdict[bytes, list[bytes]] = defaultdict(list)
    end = SLICE_TAG_BYTES + _HASH_BYTES
    for key in keys:
        by_tag[key[:SLICE_TAG_BYTES]].append(key[SLICE_TAG_BYTES:end])
    for tag, hashes in by_tag.items():
        yield from (sign, tag + bytes([tier]), b"".join(hashes))


@lru_cache(maxsize=4096)  # neighbouring blocks mostly have the same holders
def _entries(value: bytes) -> tuple[Entry, ...]:
    entries = (value[at : at + _ENTRY_BYTES] for at in range(0, len(value), _ENTRY_BYTES))
    return tuple(
        Entry(each[:INCARNATION_BYTES], each[INCARNATION_BYTES:-1], TierKind(each[-1]))
        for each in entries
    )
