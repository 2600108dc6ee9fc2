"""An engine's own work on the device: matmuls, counted while something else goes on."""

import threading
import time
from collections.abc import Callable
from functools import partial

import torch

_MATMULS_PER_WAIT = 8


class Neighbour:
    """It multiplies on a thread and a stream of its own, in this process or through `Apart`."""

    def __init__(self, device: str, size: int) -> None:
        self._stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(self._stream):
            self._matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
            self._product = torch.empty_like(self._matrix)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._rate = 0.0
        self._multiply()

    def start(self) -> None:
        self._stopping.clear()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def stop(self) -> float:
        """Its matmuls a second since `start`."""
        self.close()
        return self._rate

    def close(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        began_at, count, self._rate = time.perf_counter(), 0, 0.0
        while not (count and self._stopping.is_set()):
            self._multiply()
            count += _MATMULS_PER_WAIT
        self._rate = count / (time.perf_counter() - began_at)

    def _multiply(self) -> None:
        with torch.cuda.stream(self._stream):
            for _ in range(_MATMULS_PER_WAIT):
                torch.mm(self._matrix, self._matrix, out=self._product)
        if self._stream is not None:
            self._stream.synchronize()  # waiting for the whole device would wait for a load too


class Watch:
    """A neighbour's rates, by what went on meanwhile."""

    def __init__(self, start: Callable[[], object], stop: Callable[[], float], rest_s: float):
        self.rates: dict[str, list[float]] = {}
        self._start = start
        self._stop = stop
        self._rest_s = rest_s

    def at_rest(self, name: str, rounds: int = 1) -> None:
        for _ in range(rounds):
            self.during(name, partial(time.sleep, self._rest_s))

    def during(self, name: str, work: Callable[[], object]) -> None:
        self._start()
        try:
            work()
        finally:
            rate = self._stop()
        self.rates.setdefault(name, []).append(rate)
