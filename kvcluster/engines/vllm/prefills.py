"""Times the engine's prefills from its scheduler, which needs no wait on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class _Prefill:
    request: Any
    began_at: float
    first_token: int
    last_token: int


class Prefills:
    """A sample runs from a request's first step to its first output. It counts all that those
    steps computed, since other requests share them."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._num_scheduled = 0
        self._running: dict[str, _Prefill] = {}
        self._samples: list[tuple[int, float]] = []

    def note_step(self, scheduled: list[tuple[Any, int]]) -> None:
        for name in [
            name for name, each in self._running.items() if each.request.num_output_tokens
        ]:
            self.end(name)
        before = self._num_scheduled
        self._num_scheduled += sum(num_tokens for _, num_tokens in scheduled)
        for request, _ in scheduled:
            if (
                request.num_computed_tokens < request.num_prompt_tokens
                and not request.num_output_tokens
            ):
                new = _Prefill(request, self._clock(), before, before)
                self._running.setdefault(request.request_id, new).last_token = self._num_scheduled

    def end(self, request_id: str) -> None:
        prefill = self._running.pop(request_id, None)
        if prefill and prefill.request.num_output_tokens:
            seconds = self._clock() - prefill.began_at
            self._samples.append((prefill.last_token - prefill.first_token, seconds))

    def take_samples(self) -> list[tuple[int, float]]:
        samples, self._samples = self._samples, []
        return samples
