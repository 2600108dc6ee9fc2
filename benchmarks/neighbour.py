"""Another process's work on the same device. It runs through `Apart`."""

import threading
import time

import torch

from benchmarks.paged_engine import wait

_MATMULS_PER_WAIT = 8


class Neighbour:
    def __init__(self, device: str, size: int) -> None:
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
        began_at, count = time.perf_counter(), 0
        while not (count and self._stopping.is_set()):
            self._multiply()
            count += _MATMULS_PER_WAIT
        self._rate = count / (time.perf_counter() - began_at)

    def _multiply(self) -> None:
        for _ in range(_MATMULS_PER_WAIT):
            torch.mm(self._matrix, self._matrix, out=self._product)
        wait(self._product)
