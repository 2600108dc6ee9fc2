"""Which server takes which command. redis-py's own clients find the servers and their slots."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.connection import parse_url
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, RedisClusterException, TryAgainError
from redis.retry import Retry
from redis.sentinel import Sentinel

from kvcluster.config.urls import SENTINEL_SUFFIX, hosts_of

Command = tuple[Any, ...]
"""Its name, and then its arguments."""
_REDISCOVER_S = 0.25
_MAX_TAGS = 4096


class Redirect(NamedTuple):
    primary: redis.Redis
    is_importing: bool = False
    """It does not own the slot yet, so it takes the command only after an ASKING."""


class Topology(Protocol):
    def primaries(self) -> list[redis.Redis]: ...

    def route(self, commands: Sequence[Command]) -> dict[redis.Redis, Sequence[int]]:
        """Returns the positions of the commands for each primary."""

    def tag_on(self, primary: redis.Redis) -> bytes | None:
        """Returns a hash tag that puts a key on that primary."""

    def redirect(self, command: Command, error: redis.ResponseError) -> Redirect | None:
        """Returns where to send the command again, if the error says that its slot is moving."""

    def note_failure(self) -> None:
        """The primaries may have changed. It does not block."""

    def close(self) -> None: ...


class OnePrimary:
    """A lone server, or the one that Sentinel names whenever a connection is made."""

    def __init__(self, client: redis.Redis, sentinels: Sequence[redis.Redis] = ()) -> None:
        self._client = client
        self._sentinels = sentinels

    def primaries(self) -> list[redis.Redis]:
        return [self._client]

    def route(self, commands: Sequence[Command]) -> dict[redis.Redis, Sequence[int]]:
        return {self._client: range(len(commands))}

    def tag_on(self, primary: redis.Redis) -> bytes:
        return b"{0}"

    def redirect(self, command: Command, error: redis.ResponseError) -> None:
        return None

    def note_failure(self) -> None:
        """A primary that has become a replica may keep its connections."""
        self._client.connection_pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        for each in (self._client, *self._sentinels):
            each.close()


class ManyPrimaries:
    """A Redis Cluster."""

    def __init__(self, client: Any, hosts: list[tuple[str, int]]) -> None:
        self._client = client
        self._hosts = hosts
        """Those in the address. redis-py forgets them, but every node may move behind a name."""
        self._importers: dict[tuple[str, int], ClusterNode] = {}
        """redis-py does not know a node until it has a slot."""
        self._rediscovering = threading.Lock()

    def primaries(self) -> list[redis.Redis]:
        nodes = sorted(self._client.get_primaries(), key=lambda node: node.name)
        return list(map(self._client.get_redis_connection, nodes))

    def route(self, commands: Sequence[Command]) -> dict[redis.Redis, Sequence[int]]:
        routed = defaultdict[redis.Redis, list[int]](list)
        for at, command in enumerate(commands):
            routed[self._primary_of(_key_of(command))].append(at)
        return dict(routed)

    def tag_on(self, primary: redis.Redis) -> bytes | None:
        tags = (b"{%d}" % number for number in range(_MAX_TAGS))
        return next((tag for tag in tags if self._primary_of(tag) is primary), None)

    def redirect(self, command: Command, error: Any) -> Redirect | None:
        key = _key_of(command)
        if isinstance(error, TryAgainError):
            return Redirect(self._primary_of(key))
        if not isinstance(error, AskError | MovedError):
            return None
        error.host = error.host or self._node_of(key).host  # a cluster may announce only ports
        if isinstance(error, MovedError):
            self._client.nodes_manager.move_slot(error)
            self.note_failure()  # other slots have probably moved too
            return Redirect(self._primary_of(key))
        address = error.host, error.port
        node = self._client.get_node(*address) or self._importers.get(address)
        node = node or self._importers.setdefault(address, ClusterNode(*address))
        return Redirect(self._client.get_redis_connection(node), is_importing=True)

    def note_failure(self) -> None:
        if self._rediscovering.acquire(blocking=False):
            threading.Thread(target=self._rediscover, name="kvcluster-redis", daemon=True).start()

    def close(self) -> None:
        self._client.close()
        for node in list(self._importers.values()):
            if node.redis_connection:
                node.redis_connection.close()

    def _rediscover(self) -> None:
        try:
            with contextlib.suppress(redis.RedisError, RedisClusterException, OSError):
                self._client.nodes_manager.initialize(additional_startup_nodes_info=self._hosts)
            time.sleep(_REDISCOVER_S)
        finally:
            self._rediscovering.release()

    def _node_of(self, key: bytes) -> Any:
        return self._client.nodes_manager.get_node_from_slot(key_slot(key))

    def _primary_of(self, key: bytes) -> redis.Redis:
        primary: redis.Redis = self._client.get_redis_connection(self._node_of(key))
        return primary


def options_of(url: str, timeout_s: float) -> dict[str, Any]:
    """Returns redis-py's options for the address's first host. Raises `ValueError`."""
    parts = urlsplit(url)
    if parts.scheme != "unix":
        if any("@" in part for part in parts[2:]):
            # Part of the password would be taken for the host, and be shown as that.
            raise ValueError("percent-encode any '/', '?', '#' or '@' in the password")
        user, at, hosts = parts.netloc.rpartition("@")
        scheme, path = parts.scheme.removesuffix(SENTINEL_SUFFIX), parts.path
        if scheme != parts.scheme:  # the service's name comes before the database's number
            path = "/" + path.lstrip("/").partition("/")[2]
        url = f"{scheme}://{user}{at}{hosts.split(',')[0]}{path}?{parts.query}"
    # With no retries, the timeout is the deadline.
    timeouts = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
    replies = {"protocol": 3, "decode_responses": False}
    return {**timeouts, "max_connections": 1024, **parse_url(url), **replies}


def connect(url: str, options: dict[str, Any]) -> Topology:
    """A single host is asked whether it is part of a cluster."""
    if urlsplit(url).scheme.endswith(SENTINEL_SUFFIX):
        return _through_sentinel(url, options)
    if len(hosts := hosts_of(url)) < 2:
        client = redis.Redis.from_pool(redis.ConnectionPool(**options))
        if greeting_of(client)[b"mode"] != b"cluster":
            return OnePrimary(client)
        client.close()
    options = _for_any_host(options)
    if options.pop("db", 0) or not hosts:
        raise ValueError("a Redis Cluster is reached by host and port, and has only database 0")
    nodes = [ClusterNode(*each) for each in hosts]
    cluster = RedisCluster(startup_nodes=nodes, retry=Retry(NoBackoff(), 0), **options)
    return ManyPrimaries(cluster, hosts)


def greeting_of(client: redis.Redis) -> dict[bytes, bytes]:
    """Returns the server's answer to HELLO, which unlike INFO needs no permission."""
    connection: Any = client.connection_pool.get_connection()
    client.connection_pool.release(connection)
    return dict(connection.handshake_metadata)


def _through_sentinel(url: str, options: dict[str, Any]) -> Topology:
    options = _for_any_host(options) | {"retry": Retry(NoBackoff(), 0)}
    theirs = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinel = Sentinel(hosts_of(url), sentinel_kwargs=options | theirs | {"db": 0}, **options)
    service = unquote(urlsplit(url).path.lstrip("/").partition("/")[0])
    return OnePrimary(sentinel.master_for(service), sentinel.sentinels)


def _for_any_host(options: dict[str, Any]) -> dict[str, Any]:
    options = {name: each for name, each in options.items() if name not in ("host", "port")}
    return options | {"ssl": True} if options.pop("connection_class", None) else options


def _key_of(command: Command) -> bytes:
    key: bytes = command[3 if command[0].startswith("EVAL") else 1]
    return key
