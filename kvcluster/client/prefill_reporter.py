"""Keeps a worker's shard told of its prefill speed, without making the engine wait."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from numbers import Real

from kvcluster.client.session import SessionKeeper
from kvcluster.errors import ConfigError, KVClusterError
from kvcluster.routing.speeds import SpeedEstimator, Speeds


class PrefillReporter:
    def __init__(self, sessions: SessionKeeper) -> None:
        self._sessions = sessions
        self._speed = SpeedEstimator(Speeds().prefill_tokens_per_s, time.monotonic)
        self._sender = ThreadPoolExecutor(1, "kvcluster-speed")
        self._unsent = threading.Lock()

    def observe(self, tokens: object, seconds: object) -> None:
        if not (isinstance(tokens, Real) and isinstance(seconds, Real)):
            raise ConfigError(f"tokens and seconds must be numbers, not {tokens!r} and {seconds!r}")
        self._speed.observe(float(tokens), float(seconds))
        if self._speed.is_measured and self._unsent.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):  # the worker is closed
                self._sender.submit(self._send)

    def close(self) -> None:
        self._sender.shutdown(wait=False, cancel_futures=True)

    def _send(self) -> None:
        self._unsent.release()
        with contextlib.suppress(KVClusterError):  # the next prefill tells it
            session = self._sessions.current()
            session.calls.prefills_at(session.id, self._speed.value)
