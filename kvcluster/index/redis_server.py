"""A connection to Redis that fails fast, in one line, and never shows the password."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis

from kvcluster.config.urls import redact
from kvcluster.errors import ConfigError, UnavailableError, one_line
from kvcluster.index.interface import IndexFullError
from kvcluster.rpc.breaker import Breaker

_REST_S = 0.5


class RedisServer:
    def __init__(self, url: str, timeout_s: float) -> None:
        self.address = redact(url)
        try:
            if url.startswith("redis") and any("@" in part for part in urlsplit(url)[2:]):
                # Part of the password would be taken for the host, and be shown as that.
                raise ValueError("percent-encode any '/', '?', '#' or '@' in the password")
            # Unlike Redis(host=...), from_url does not retry, so the timeout is the deadline.
            self.client = redis.Redis.from_url(
                url,
                socket_timeout=timeout_s,
                socket_connect_timeout=timeout_s,
                max_connections=1024,
            )
        except ValueError as error:
            raise ConfigError(f"Redis address {self.address}: {error}") from None
        self._timeout_s = timeout_s
        self._breaker = Breaker(_REST_S)
        self._failure = ""

    @contextmanager
    def guarded(self) -> Iterator[redis.Redis]:
        """Turns any failure into `UnavailableError`. A slow one opens the breaker."""
        if not self._breaker.admits(self._timeout_s):
            raise UnavailableError(self._failure)
        began_at = time.monotonic()
        try:
            yield self.client
        except (redis.RedisError, OSError) as error:
            self._failure = f"Redis at {self.address} is unavailable: {_describe(error)}"
            if time.monotonic() - began_at > self._timeout_s / 2:
                self._breaker.trip()
            else:  # a refusal costs nobody any time
                self._breaker.reset()
            is_full = isinstance(error, redis.OutOfMemoryError)
            raise (IndexFullError if is_full else UnavailableError)(self._failure) from None
        self._breaker.reset()

    def run(self, *command: Any) -> Any:
        """Guarded, and without redis-py's look at each argument, which halves a long one's time."""
        with self.guarded() as client:
            connection = client.connection_pool.get_connection()
            try:
                connection.send_packed_command([hiredis.pack_command(command)])
                return connection.read_response()
            except BaseException:
                connection.disconnect()  # a late reply must never be read as the next command's
                raise
            finally:
                client.connection_pool.release(connection)

    def require_usable(self) -> None:
        with self.guarded() as client:
            try:
                info = client.info()
            except TypeError as error:  # options in the URL go to the connection's constructor
                raise ConfigError(f"Redis address {self.address}: {error}") from None
        if info.get("cluster_enabled"):
            raise ConfigError(f"Redis at {self.address} is a Redis Cluster; use a single server")
        if int(str(info["redis_version"]).split(".")[0]) < 7:
            raise ConfigError(f"Redis at {self.address} is {info['redis_version']}; 7.0 is needed")


def _describe(error: Exception) -> str:
    # A server that does not know HELLO or AUTH quotes their arguments, the password among them.
    return one_line(error).partition(", with args beginning with")[0]
