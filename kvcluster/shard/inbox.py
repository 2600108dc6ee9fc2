"""Reads a shard's mail, and carries each command out on a thread."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec import msgpack

from kvcluster.background import Loop
from kvcluster.errors import UnavailableError, one_line
from kvcluster.index.mail import MAX_WAIT_S, OpenMail
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.commands import Answer, Command, Envelope, Prefetch

logger = logging.getLogger(__name__)

_THREADS = 4
_MAX_PREFETCHES = 64  # a later one would land after its request had been served
_MAX_COMMANDS = 256
_ENVELOPE = msgpack.Decoder(Envelope)


class Inbox:
    def __init__(
        self,
        opened: OpenMail,
        box: bytes,
        carry_out: Callable[[Command], Answer],
        counters: Counters,
    ) -> None:
        self._mail = opened.mail
        self._box = box
        self._carry_out = carry_out
        self._counters = counters
        # Apart, so that no command waits behind prefetches on a slow link.
        self._prefetchers = ThreadPoolExecutor(_THREADS, "kvcluster-prefetch")
        self._others = ThreadPoolExecutor(_THREADS, "kvcluster-command")
        self._prefetch_room = threading.Semaphore(_MAX_PREFETCHES)
        self._other_room = threading.Semaphore(_MAX_COMMANDS)
        self._loop = Loop("inbox", self._read, MAX_WAIT_S / 100, self._count_failure, opened.close)
        self._loop.start(at_once=True)

    def close(self) -> None:
        self._loop.close(wait=False)
        for threads in (self._prefetchers, self._others):
            threads.shutdown(wait=False, cancel_futures=True)

    def _read(self) -> float:
        """Waits for one command, and returns the seconds to rest before the next."""
        try:
            if message := self._mail.take(self._box, MAX_WAIT_S):
                self._dispatch(_ENVELOPE.decode(message))
        except UnavailableError:  # the publisher reports the index's failures
            return MAX_WAIT_S / 4
        return 0

    def _dispatch(self, envelope: Envelope) -> None:
        if isinstance(envelope.command, Prefetch):
            threads, room, drops = self._prefetchers, self._prefetch_room, "dropped_prefetches"
        else:
            threads, room, drops = self._others, self._other_room, "failed_orders"
        if room.acquire(blocking=False):
            threads.submit(self._answer, envelope).add_done_callback(lambda _: room.release())
        else:
            self._counters.add(drops)

    def _answer(self, envelope: Envelope) -> None:
        try:
            answer = self._carry_out(envelope.command)
        except Exception as error:
            self._count_failure(error)
            answer = Answer(self._box, error=one_line(error))
        if envelope.reply_to:
            try:
                self._mail.answer(envelope.reply_to, msgpack.encode(answer))
            except UnavailableError as error:
                self._count_failure(error)

    def _count_failure(self, error: Exception) -> None:
        if not self._loop.is_closed:
            self._counters.add("failed_orders")
            logger.warning("a command from a scheduler failed: %s", one_line(error))
