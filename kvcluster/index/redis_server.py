"""A connection to Redis that fails fast, in one line, and never shows the password."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from kvcluster.config.urls import redact
from kvcluster.errors import ConfigError, UnavailableError, one_line

_REST_S = 0.5


class RedisServer:
    def __init__(self, url: str, timeout_s: float) -> None:
        self.address = redact(url)
        try:
            # Unlike Redis(host=...), from_url does not retry, so the timeout is the deadline.
            self.client = redis.Redis.from_url(
                url,
                socket_timeout=timeout_s,
                socket_connect_timeout=timeout_s,
                max_connections=1024,
            )
        except ValueError as error:
            raise ConfigError(f"Redis address {self.address}: {error}") from None
        self._resting_until = 0.0
        self._failure = ""

    @contextmanager
    def guarded(self) -> Iterator[redis.Redis]:
        """Turns any failure into `UnavailableError`. After a timeout it rests, and fails fast."""
        if time.monotonic() < self._resting_until:
            raise UnavailableError(self._failure)
        try:
            yield self.client
        except (redis.RedisError, OSError) as error:
            self._failure = f"Redis at {self.address} is unavailable: {one_line(error)}"
            if isinstance(error, redis.TimeoutError):
                self._resting_until = time.monotonic() + _REST_S
            raise UnavailableError(self._failure) from None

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
