"""Reads a shard's mail, and carries each order out on a thread."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec import msgpack

from kvcluster.errors import UnavailableError, one_line
from kvcluster.index.mail import MAX_WAIT_S, OpenMail
from kvcluster.metrics.counters import Counters
from kvcluster.shard.orders import Answer, Letter, Order, Prefetch

logger = logging.getLogger(__name__)

_THREADS = 4
_MAX_PREFETCHES = 64  # a later one would land after its request had been served
_MAX_ORDERS = 256
_LETTER = msgpack.Decoder(Letter)


class Inbox:
    def __init__(
        self, opened: OpenMail, box: bytes, carry_out: Callable[[Order], Answer], counters: Counters
    ) -> None:
        self._mail, self._close_mail = opened.mail, opened.close
        self._box = box
        self._carry_out = carry_out
        self._counters = counters
        # Apart, so that no order waits behind prefetches on a slow link.
        self._prefetchers = ThreadPoolExecutor(_THREADS, "kvcluster-prefetch")
        self._others = ThreadPoolExecutor(_THREADS, "kvcluster-order")
        self._prefetch_room = threading.Semaphore(_MAX_PREFETCHES)
        self._other_room = threading.Semaphore(_MAX_ORDERS)
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="kvcluster-inbox", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for threads in (self._prefetchers, self._others):
            threads.shutdown(wait=False, cancel_futures=True)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                if message := self._mail.take(self._box, MAX_WAIT_S):
                    self._dispatch(_LETTER.decode(message))
            except UnavailableError:  # the publisher reports the index's failures
                self._closed.wait(MAX_WAIT_S / 4)
            except Exception as error:  # this thread must outlive any one failure
                if not self._closed.is_set():
                    self._count_failure(error)
                    self._closed.wait(MAX_WAIT_S / 100)
        self._close_mail()

    def _dispatch(self, letter: Letter) -> None:
        if isinstance(letter.order, Prefetch):
            threads, room, drops = self._prefetchers, self._prefetch_room, "dropped_prefetches"
        else:
            threads, room, drops = self._others, self._other_room, "failed_orders"
        if room.acquire(blocking=False):
            threads.submit(self._answer, letter).add_done_callback(lambda _: room.release())
        else:
            self._counters.add(drops)

    def _answer(self, letter: Letter) -> None:
        try:
            answer = self._carry_out(letter.order)
        except Exception as error:
            self._count_failure(error)
            answer = Answer(self._box, error=one_line(error))
        if letter.reply_to:
            try:
                self._mail.post([(letter.reply_to, msgpack.encode(answer))])
            except UnavailableError as error:
                self._count_failure(error)

    def _count_failure(self, error: Exception) -> None:
        self._counters.add("failed_orders")
        logger.warning("an order from a scheduler failed: %s", one_line(error))
