"""The one thread that makes a GPU's NCCL calls, and the right to its next job."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvcluster.errors import TransferError

Result = TypeVar("Result")


class Lane:
    """A claim is good for one job, and no other is granted until that job has ended.

    A job that never ends, such as a join whose peer never comes, keeps the lane for good: NCCL
    is unsafe to call beside it. The thread is a daemon, so the process can still exit.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._token: bytes | None = None
        self._due_at = 0.0
        self._running = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._work, name="kvcluster-nccl", daemon=True).start()

    def claim(self, token: bytes, wait_s: float, ttl_s: float) -> bool:
        """An unused claim ends after `ttl_s`, as its holder may have died."""
        give_up_at = time.monotonic() + wait_s
        with self._changed:
            while self._token is not None:
                now = time.monotonic()
                if now >= self._due_at and not self._running:
                    break
                if now >= min(give_up_at, self._due_at):  # nobody waits behind an overdue job
                    return False
                self._changed.wait(min(give_up_at, self._due_at) - now)
            self._token, self._due_at = token, time.monotonic() + ttl_s
            return True

    def unclaim(self, token: bytes) -> None:
        """Gives up a claim, unless it was used."""
        with self._changed:
            if self._token == token and not self._running:
                self._token = None
                self._changed.notify_all()

    def run(self, token: bytes, job: Callable[[], Result], expected_s: float) -> Future[Result]:
        with self._changed:
            if self._token != token or self._running:
                raise TransferError("the claim on the NCCL lane has lapsed", "claim")
            self._running, self._due_at = True, time.monotonic() + expected_s
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                result = job()
            except Exception as error:
                self._free()
                future.set_exception(error)
            else:
                self._free()
                future.set_result(result)

    def _free(self) -> None:
        with self._changed:
            self._token, self._running = None, False
            self._changed.notify_all()
