"""Keeps a worker attached in the namespace of the model as it is now."""

import dataclasses
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from kvcluster.client.adapters import WorkerControls
from kvcluster.client.worker import Worker
from kvcluster.engines.transformers.support import require_supported
from kvcluster.engines.transformers.weights import WeightsStamp, digest_model, take_stamp
from kvcluster.errors import ConfigError, RequestHashError, one_line
from kvcluster.model.spec import ModelSpec

logger = logging.getLogger(__name__)

_RETRY_S = 10.0


class Binding:
    """Safe from many threads."""

    def __init__(
        self, model: Any, attach: Callable[[ModelSpec], Worker], weights: str | None
    ) -> None:
        self._model = model
        self._attach = attach
        self._lock = threading.RLock()
        self._worker: Worker | None = None
        self._stamp: WeightsStamp
        self._earlier_counts: Counter[str] = Counter()
        self._retry_at = 0.0
        self._is_closed = False
        self.identify(weights)

    def identify(self, weights: str | None) -> None:
        """Attaches under this version, or else a digest. Raises if it cannot."""
        if weights is not None and not (weights and isinstance(weights, str)):
            raise ConfigError(f"weights must be a version as text, not {weights!r}")
        with self._lock:
            if self._is_closed:
                raise ConfigError("this model's worker is closed; attach it again")
            self._by_digest = weights is None
            self._leave(take_stamp(self._model), weights)
            self._join()

    def current(self) -> tuple[Worker, WeightsStamp]:
        """The worker, and the model's state that it stands for. Raises `RequestHashError`."""
        with self._lock:
            if self._is_closed:
                raise RequestHashError("the worker is closed", "closed")
            stamp = take_stamp(self._model, self._stamp)
            if len(stamp.devices) > 1:
                raise RequestHashError("the model is on several devices", "devices")
            if not self._stamp.holds_for(stamp):
                self._earlier_counts["weights_changes"] += 1
                # The user's version named the old weights, and says that a digest is unwanted.
                self._leave(stamp, None if self._by_digest else f"changed:{secrets.token_hex(16)}")
            self._stamp = stamp  # it may watch more layers than the last
            if self._worker is None and time.monotonic() >= self._retry_at:
                try:
                    self._join()
                except Exception as error:
                    self._retry_at = time.monotonic() + _RETRY_S
                    logger.warning("the changed model runs uncached: %s", one_line(error))
            if self._worker is None:
                raise RequestHashError("the changed model could not attach", "detached")
            return self._worker, self._stamp

    def note_uncacheable(self, reason: str) -> None:
        """For the cluster's metrics, which would not hear of a call that never loads."""
        if worker := self._worker:
            WorkerControls(worker).note_uncacheable(reason)

    def stats(self) -> Counter[str]:
        with self._lock:
            return self._earlier_counts + Counter(self._worker.stats() if self._worker else {})

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._detach()

    def _leave(self, stamp: WeightsStamp, weights: str | None) -> None:
        self._detach()
        self._stamp, self._weights, self._retry_at = stamp, weights, 0.0

    def _join(self) -> None:
        # First, so that a refusal does not wait for a digest.
        spec = ModelSpec.from_hf(self._model.config.to_dict(), dtype=self._model.dtype)
        require_supported(self._model, spec)
        self._weights = self._weights or digest_model(self._model)
        self._worker = self._attach(dataclasses.replace(spec, weights=self._weights))

    def _detach(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
            self._earlier_counts.update(worker.stats())
