"""Opens an index by its address, and serves one from memory."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from kvcluster.index.interface import Blocks, Membership
from kvcluster.index.memory import MemoryBlocks, MemoryMembership
from kvcluster.index.redis.blocks import RedisBlocks
from kvcluster.index.redis.membership import RedisMembership
from kvcluster.index.redis.server import RedisServer
from kvcluster.rpc.calls import Channel, serve
from kvcluster.rpc.sockets import Acceptor

MEMORY_SCHEME = "memory://"
"""Followed by the local socket that was given to `serve_index`."""


@dataclass(frozen=True)
class Index:
    kind: Literal["redis", "memory"]
    membership: Membership
    blocks: Blocks
    close: Callable[[], None]


def open_index(url: str, deployment: str, timeout_s: float) -> Index:
    """Connects on first use."""
    if not url.startswith(MEMORY_SCHEME):
        return redis_index(RedisServer(url, timeout_s), deployment)
    socket = url.removeprefix(MEMORY_SCHEME)
    members, blocks = Channel(socket), Channel(f"{socket}/blocks")

    def close() -> None:
        members.close()
        blocks.close()

    return Index(
        "memory", members.bind(Membership, timeout_s), blocks.bind(Blocks, timeout_s), close
    )


def redis_index(server: RedisServer, deployment: str) -> Index:
    parts = RedisMembership(server, deployment), RedisBlocks(server, deployment)
    return Index("redis", *parts, server.close)


def serve_index(socket: str) -> list[Acceptor]:
    membership = MemoryMembership(time.monotonic)
    return [
        serve(socket, Membership, membership),
        serve(f"{socket}/blocks", Blocks, MemoryBlocks(membership)),
    ]


def require_index(url: str, timeout_s: float) -> None:
    """Raises, naming the cause, unless a Redis at this address answers and will do."""
    if not url.startswith(MEMORY_SCHEME):
        with closing(RedisServer(url, timeout_s)) as server:
            server.require_usable()
