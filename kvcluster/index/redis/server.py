"""A connection to Redis that fails fast, in one line, and never shows the password."""

import hashlib
import itertools
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import hiredis
import redis
from redis.exceptions import NoScriptError, RedisClusterException

from kvcluster.config.urls import SENTINEL_SUFFIX, redact
from kvcluster.errors import ConfigError, UnavailableError, one_line
from kvcluster.index.interface import IndexFullError
from kvcluster.index.redis.topology import Command, Topology, connect, greeting_of, options_of
from kvcluster.rpc.breaker import Breaker

_REST_S = 0.5
_SCAN_KEYS = 1024
_PROMPT_REDIRECTS = 2
"""A slot that has moved and is moving again needs so many."""
_REDIRECT_REST_S = 0.01
_CLIENT_REPR = re.compile(r"<redis\.client\.Redis\(.*?\)>\)>\)> - ")


class Script(NamedTuple):
    source: str
    digest: str
    suffix: str
    """Of the commands that run it. A user who may only read is allowed those with `_RO`."""

    @classmethod
    def of(cls, source: str, *, is_read_only: bool = False) -> "Script":
        digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        return cls(source, digest, "_RO" if is_read_only else "")


class RedisServer:
    """Safe from many threads. It connects on first use."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.address = redact(url)
        try:
            self._options = options_of(url, timeout_s)
        except ValueError as error:
            raise ConfigError(f"Redis address {self.address}: {error}") from None
        self._url = url
        self._timeout_s = timeout_s
        self._topology: Topology | None = None
        self._adopting = threading.Lock()
        self._breaker = Breaker(_REST_S)
        self._failure = ""

    def run(
        self,
        commands: Sequence[Command],
        allowed: type[Exception] | tuple[()] = (),
        *,
        skips_breaker: bool = False,
    ) -> list[Any]:
        """Returns their replies after one round trip to each primary concerned, all at once.

        An error reply is raised, unless it is of the `allowed` kind.
        """
        if not commands:
            return []
        deadline = time.monotonic() + self._timeout_s
        with self.guarded(skips_breaker=skips_breaker) as topology:
            replies, failed = _exchange(commands, topology.route(commands))
            if failed:
                _follow_redirects(topology, commands, replies, failed, deadline)
            for at in failed:
                if isinstance(replies[at], Exception) and not isinstance(replies[at], allowed):
                    raise replies[at]
            return replies

    def evaluate(
        self, script: Script, keys: Sequence[bytes], *arguments: object, skips_breaker: bool = False
    ) -> Any:
        rest = len(keys), *keys, *arguments
        by_digest = f"EVALSHA{script.suffix}", script.digest, *rest
        [reply] = self.run([by_digest], NoScriptError, skips_breaker=skips_breaker)
        if isinstance(reply, NoScriptError):
            by_source = f"EVAL{script.suffix}", script.source, *rest
            [reply] = self.run([by_source], skips_breaker=skips_breaker)
        return reply

    def tags_beside(self, commands: Sequence[Command]) -> list[bytes]:
        """Returns a hash tag for each primary that these commands go to."""
        with self.guarded(skips_breaker=True) as topology:  # it asks no server
            return list(filter(None, map(topology.tag_on, topology.route(commands))))

    def scan(self, cursor: bytes, pattern: bytes) -> tuple[bytes, list[bytes]]:
        """Goes over one primary after another. The first cursor is empty, and so is the last."""
        number, position = map(int, cursor.split() or (0, 0))
        with self.guarded() as topology:
            primaries: list[Any] = topology.primaries()
            position, keys = primaries[number % len(primaries)].scan(position, pattern, _SCAN_KEYS)
        number += not position
        return b"%d %d" % (number, position) if number < len(primaries) else b"", keys

    def require_usable(self) -> None:
        with self.guarded() as topology:
            greetings = list(map(greeting_of, topology.primaries()))
        for each in greetings:
            if each[b"mode"] == b"sentinel":
                raise ConfigError(
                    f"{self.address} is a Sentinel; write redis{SENTINEL_SUFFIX}://host:port/SERVICE"
                )
            if int((version := each[b"version"].decode()).split(".")[0]) < 7:
                raise ConfigError(f"Redis at {self.address} is {version}; 7.0 is needed")

    def close(self) -> None:
        topology, self._topology = self._topology, None
        if topology:
            topology.close()

    @contextmanager
    def guarded(self, *, skips_breaker: bool = False) -> Iterator[Topology]:
        """Turns any failure into `UnavailableError`. A slow one opens the breaker.

        With `skips_breaker`, the block runs even while the breaker is open, and its success does
        not close it. The first connection always heeds the breaker.
        """
        heeds_breaker = not skips_breaker or self._topology is None
        if heeds_breaker and not self._breaker.admits(self._timeout_s):
            raise UnavailableError(self._failure)
        began_at = time.monotonic()
        try:
            yield self._topology or self._connect()
        except (redis.RedisError, RedisClusterException, OSError) as error:
            self._failure = f"Redis at {self.address} is unavailable: {_describe(error)}"
            if time.monotonic() - began_at > self._timeout_s / 2:
                self._breaker.trip()
            else:  # a refusal costs nobody any time
                self._breaker.reset()
            if isinstance(error, redis.OutOfMemoryError):
                raise IndexFullError(self._failure) from None
            if topology := self._topology:
                topology.note_failure()
            raise UnavailableError(self._failure) from None
        if heeds_breaker:
            self._breaker.reset()

    def _connect(self) -> Topology:
        try:
            topology = connect(self._url, self._options)
        except (TypeError, ValueError) as error:  # options in the URL go to redis-py unchecked
            raise ConfigError(f"Redis address {self.address}: {error}") from None
        with self._adopting:
            if self._topology:
                topology.close()
            self._topology = self._topology or topology
            return self._topology


def _exchange(
    commands: Sequence[Command], routed: Mapping[redis.Redis, Sequence[int]]
) -> tuple[list[Any], list[int]]:
    """Returns the replies, and the positions of those that are errors. redis-py's own pipelines
    look at every argument and retry, which takes several times as long and has no deadline."""
    replies: list[Any] = [None] * len(commands)
    failed, taken = [], []
    try:
        for primary, positions in routed.items():
            taken.append((primary, connection := primary.connection_pool.get_connection()))
            packed = b"".join([hiredis.pack_command(commands[at]) for at in positions])
            connection.send_packed_command([packed])
        for primary, connection in taken:
            for at in routed[primary]:
                try:
                    replies[at] = connection.read_response()
                except redis.ResponseError as error:
                    replies[at] = error
                    failed.append(at)
    except BaseException:
        for _, connection in taken:
            connection.disconnect()  # a late reply must never be read as the next command's
        raise
    finally:
        for primary, connection in taken:
            primary.connection_pool.release(connection)
    return replies, failed


def _follow_redirects(
    topology: Topology,
    commands: Sequence[Command],
    replies: list[Any],
    failed: list[int],
    deadline: float,
) -> None:
    """Sends again those of the failed commands whose slots are moving, and replaces their replies.

    redis-py's own client takes them one by one, has no deadline, and fails on a new node.
    """
    for attempt in itertools.count():
        again, places = list[Command](), dict[int, int]()
        routed = defaultdict[redis.Redis, list[int]](list)
        for at in sorted(failed):
            if redirect := topology.redirect(commands[at], replies[at]):
                steps = [("ASKING",), commands[at]] if redirect.is_importing else [commands[at]]
                routed[redirect.primary] += range(len(again), len(again) + len(steps))
                again += steps
                places[at] = len(again) - 1
        if not again:
            return
        if attempt >= _PROMPT_REDIRECTS:
            if time.monotonic() + _REDIRECT_REST_S > deadline:
                return
            time.sleep(_REDIRECT_REST_S)
        answers, _ = _exchange(again, routed)
        for at, place in places.items():
            replies[at] = answers[place]
        failed = [at for at in places if isinstance(replies[at], Exception)]


def _describe(error: Exception) -> str:
    text = _CLIENT_REPR.sub("", one_line(error))  # redis-py quotes every option of each Sentinel
    # A server that does not know HELLO or AUTH quotes their arguments, the password among them.
    return text.partition(", with args beginning with")[0]
