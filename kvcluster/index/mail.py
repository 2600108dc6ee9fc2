"""Queues of messages beside the index, for a scheduler that can reach no shard directly."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvcluster.index.opening import MEMORY_SCHEME
from kvcluster.index.redis.names import prefix_of
from kvcluster.index.redis.server import RedisServer
from kvcluster.index.redis.topology import Command
from kvcluster.rpc.calls import Channel

MAX_WAIT_S = 1.0
MAX_MESSAGES = 256
_KEEP_S = 60


class Mail(Protocol):
    """A message arrives once or not at all. Each method may raise `UnavailableError`."""

    def post(self, messages: list[tuple[bytes, bytes]]) -> None:
        """Each is a box and a message. A full box drops its oldest; an unread one expires."""

    def answer(self, box: bytes, message: bytes) -> None:
        """As `post`, but the box is never full, since every shard may have been asked at once."""

    def take(self, box: bytes, wait_s: float) -> bytes | None:
        """The box's oldest message, waiting up to `wait_s`, which is at most `MAX_WAIT_S`."""


class RedisMail:
    def __init__(self, url: str, deployment: str, timeout_s: float) -> None:
        self._posting = RedisServer(url, timeout_s)
        self._waiting = RedisServer(url, timeout_s + 2 * MAX_WAIT_S)
        self._prefix = prefix_of(deployment, "mail")

    def post(self, messages: list[tuple[bytes, bytes]]) -> None:
        commands: list[Command] = []
        for box, message in messages:
            key = self._prefix + box
            commands += ("RPUSH", key, message), ("EXPIRE", key, _KEEP_S)
            commands.append(("LTRIM", key, -MAX_MESSAGES, -1))
        self._posting.run(commands)

    def answer(self, box: bytes, message: bytes) -> None:
        key = self._prefix + box
        self._posting.run([("RPUSH", key, message), ("EXPIRE", key, _KEEP_S)])

    def take(self, box: bytes, wait_s: float) -> bytes | None:
        wait_s = max(wait_s, 0.01)  # to Redis, a wait of 0 has no end
        [found] = self._waiting.run([("BLPOP", self._prefix + box, wait_s)])
        return found[1] if found else None

    def close(self) -> None:
        self._posting.close()
        self._waiting.close()


class MemoryMail:
    def __init__(self) -> None:
        self._posted = threading.Condition()
        self._boxes: dict[bytes, tuple[deque[bytes], float]] = {}

    def post(self, messages: list[tuple[bytes, bytes]]) -> None:
        self._append(messages, MAX_MESSAGES)

    def answer(self, box: bytes, message: bytes) -> None:
        self._append([(box, message)], None)

    def _append(self, messages: list[tuple[bytes, bytes]], limit: int | None) -> None:
        now = time.monotonic()
        with self._posted:
            self._boxes = {box: each for box, each in self._boxes.items() if each[1] > now}
            for box, message in messages:
                queue = self._boxes[box][0] if box in self._boxes else deque(maxlen=limit)
                queue.append(message)
                self._boxes[box] = queue, now + _KEEP_S
            self._posted.notify_all()

    def take(self, box: bytes, wait_s: float) -> bytes | None:
        with self._posted:
            queue = self._posted.wait_for(lambda: self._boxes.get(box, (None,))[0], wait_s)
            return queue.popleft() if queue else None


@dataclass(frozen=True)
class OpenMail:
    mail: Mail
    close: Callable[[], None]


def mail_socket(index_socket: str) -> str:
    """Where the host of an in-memory index serves a `MemoryMail`."""
    return f"{index_socket}/mail"


def open_mail(url: str, deployment: str, timeout_s: float) -> OpenMail:
    """Connects on first use."""
    if url.startswith(MEMORY_SCHEME):
        channel = Channel(mail_socket(url.removeprefix(MEMORY_SCHEME)))
        return OpenMail(channel.bind(Mail, timeout_s + MAX_WAIT_S), channel.close)
    mail = RedisMail(url, deployment, timeout_s)
    return OpenMail(mail, mail.close)
