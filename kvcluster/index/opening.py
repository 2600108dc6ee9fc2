"""Opens an index by its address."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvcluster.index.interface import Index
from kvcluster.index.redis_index import RedisIndex
from kvcluster.index.redis_server import RedisServer
from kvcluster.rpc.calls import Channel

MEMORY_SCHEME = "memory://"
"""Followed by the local socket on which an actor serves a `MemoryIndex`."""


@dataclass(frozen=True)
class OpenIndex:
    kind: Literal["redis", "memory"]
    index: Index
    close: Callable[[], None]


def open_index(url: str, deployment: str, timeout_s: float) -> OpenIndex:
    """Connects on first use."""
    if url.startswith(MEMORY_SCHEME):
        channel = Channel(url.removeprefix(MEMORY_SCHEME))
        return OpenIndex("memory", channel.bind(Index, timeout_s), channel.close)
    server = RedisServer(url, timeout_s)
    return OpenIndex("redis", RedisIndex(server, deployment), server.client.close)


def require_index(url: str, timeout_s: float) -> None:
    """Raises, naming the cause, unless a Redis at this address answers and will do."""
    if not url.startswith(MEMORY_SCHEME):
        server = RedisServer(url, timeout_s)
        with server.client:
            server.require_usable()
