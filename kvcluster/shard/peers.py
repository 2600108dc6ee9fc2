"""This shard's calls to others. Each failure is counted, and a silent peer is left alone."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from kvcluster.errors import (
    DeviceStuckError,
    KVClusterError,
    TransferError,
    UnavailableError,
    one_line,
)
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.peer import PeerApi
from kvcluster.protocol.records import ShardRecord
from kvcluster.rpc.breaker import Breaker

logger = logging.getLogger(__name__)

PeerFinder = Callable[[ShardRecord, float], PeerApi]
"""Returns a shard's `PeerApi`, whose calls end by the given deadline."""

_SHUN_S = 2.0
_MAX_NOTICES = 256


class Peers:
    def __init__(self, find: PeerFinder, call_s: float, counters: Counters) -> None:
        self.find = find
        self._call_s = call_s
        self._counters = counters
        self._breakers: dict[str, tuple[bytes, Breaker]] = {}
        self._notices = ThreadPoolExecutor(2, "kvcluster-notice")
        self._room_for_notices = threading.Semaphore(_MAX_NOTICES)

    def prompt(self, peer: ShardRecord, deadline: float = math.inf) -> PeerApi:
        """For a short call. A frozen peer then costs one timeout, and leaves time for another."""
        return self.find(peer, min(deadline, time.monotonic() + self._call_s))

    @contextlib.contextmanager
    def attempt(self, peer: ShardRecord, *, is_promised: bool = False) -> Iterator[None]:
        """Counts any failure of the block, and raises it as a `TransferError` with its reason.

        A peer that has just failed is not tried, unless the block reads pages that it has leased.
        """
        breaker = self._breaker(peer)
        if not is_promised and not breaker.admits(self._call_s):
            raise TransferError(f"{peer.name} has just failed to answer", "peer")
        try:
            yield
        except Exception as error:
            reason = error.reason if isinstance(error, TransferError) else "peer"
            self._counters.add(f"failed_pulls.{reason}")
            logger.warning("a pull from %s failed: %s", peer.name, one_line(error))
            if isinstance(error, UnavailableError) or reason == "timeout":
                breaker.trip()
            else:
                breaker.reset()
            if isinstance(error, DeviceStuckError):
                raise
            raise TransferError(one_line(error), reason) from None
        breaker.reset()

    def notify(self, peer: ShardRecord, call: Callable[[PeerApi], object]) -> None:
        """Makes a call in the background, if there is room. Its answer and failure are ignored."""

        def send() -> None:
            try:
                with contextlib.suppress(KVClusterError):
                    call(self.prompt(peer))
            finally:
                self._room_for_notices.release()

        if self._room_for_notices.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):  # the shard is closing
                self._notices.submit(send)

    def close(self) -> None:
        self._notices.shutdown(wait=False, cancel_futures=True)

    def _breaker(self, peer: ShardRecord) -> Breaker:
        """They go by name, so that a successor's takes the place of its predecessor's."""
        found = self._breakers.get(peer.name)
        if found is None or found[0] != peer.incarnation:
            found = self._breakers[peer.name] = peer.incarnation, Breaker(_SHUN_S)
        return found[1]
