"""What each vLLM server is timed on, and the checks that it did that work."""

import contextlib
import json
import math
import random
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import psutil

from benchmarks.race import BenchmarkError, Contender
from benchmarks.vllm_server import Server

_TOKEN_IDS = range(1000, 30_000)
_QUIET_CORES = 0.3
_QUIET_S = 0.25
_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Answer:
    text: str
    logprobs: list[float]
    cached_tokens: int

    def says_the_same_as(self, other: "Answer") -> bool:
        return self.text == other.text and all(
            math.isclose(ours, theirs, abs_tol=1e-3)
            for ours, theirs in zip(self.logprobs, other.logprobs, strict=True)
        )


def prompt(num_tokens: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(_TOKEN_IDS, k=num_tokens)


class Stream:
    """A greedy completion. The constructor returns with the first token."""

    def __init__(self, server: Server, prompts: object, max_tokens: int) -> None:
        body = {
            "prompt": prompts,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        self._reply = server.open("v1/completions", body)
        self._first = self._reply.readline()

    def finish(self) -> Answer:
        with self._reply:
            lines = [self._first, *self._reply]
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        if not events or not events[-1].get("usage"):
            raise BenchmarkError(f"vLLM did not finish a request: {events[-1:]}")
        choices = [choice for event in events for choice in event["choices"]]
        choices.sort(key=lambda choice: choice["index"])
        return Answer(
            "".join(choice["text"] for choice in choices),
            [each for choice in choices for each in choice["logprobs"]["token_logprobs"]],
            (events[-1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        )


class FirstToken:
    """Times one prompt, of which `num_cached` tokens must come from `source`."""

    def __init__(
        self, server: Server, tokens: list[int], expected: Answer, num_cached: int, source: str
    ) -> None:
        self._server = server
        self._tokens = tokens
        self._expected = expected
        self._num_cached = num_cached
        self._source = source

    def contender(self) -> Contender:
        return Contender(self._run, self._prepare, self._is_correct)

    def _prepare(self) -> None:
        if self._source != "local_cache_hit":
            forget(self._server)
            # The first request after a reset has kvcluster check the weights, so it is not timed.
            Stream(self._server, prompt(1, "step"), 1).finish()
        self._before = self._tokens_from_source()
        await_quiet()

    def _run(self) -> None:
        self._stream = Stream(self._server, self._tokens, len(self._expected.logprobs))

    def _is_correct(self) -> bool:
        answer = self._stream.finish()
        counted = self._tokens_from_source() - self._before
        wanted = self._num_cached, self._num_cached or len(self._tokens)
        if (answer.cached_tokens, counted) != wanted:
            raise BenchmarkError(
                f"{self._server.log.stem} had {answer.cached_tokens} tokens cached and {counted} "
                f"from {self._source}, not {wanted[0]} and {wanted[1]}"
            )
        return answer.says_the_same_as(self._expected)

    def _tokens_from_source(self) -> float:
        with self._server.open("metrics") as reply:
            pattern = rf'prompt_tokens_by_source_total{{.*source="{self._source}".*}} (\S+)'
            return sum(map(float, re.findall(pattern, reply.read().decode())))


class NoReuse:
    """Times whole batches of new prompts. Every server gets the same ones, and must agree."""

    def __init__(self, batch: int, num_tokens: int, max_tokens: int) -> None:
        self._batch = batch
        self._num_tokens = num_tokens
        self._max_tokens = max_tokens
        self._first_answers: dict[int, Answer] = {}

    def contender(self, server: Server) -> Contender:
        batches: list[list[list[int]]] = []
        answers: list[Answer] = []

        def prepare() -> None:
            seeds = ((len(batches), number) for number in range(self._batch))
            batches.append([prompt(self._num_tokens, seed) for seed in seeds])

        def run() -> None:
            answers.append(Stream(server, batches[-1], self._max_tokens).finish())

        def is_correct() -> bool:
            await_quiet()
            first = self._first_answers.setdefault(len(answers), answers[-1])
            return not answers[-1].cached_tokens and answers[-1].says_the_same_as(first)

        return Contender(run, prepare, is_correct)


def forget(server: Server) -> None:
    """Empties vLLM's own cache and not the connector's, as if the request went to a replica."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with server.open("reset_prefix_cache?reset_external=false", {}) as reply:
            if json.load(reply)["success"]:
                return
        # A connector may hear that a save has ended only in the engine's next step.
        Stream(server, prompt(1, "step"), 1).finish()
    raise BenchmarkError(f"{server.log.stem} would not empty its prefix cache")


def await_quiet() -> None:
    """vLLM spins for a second after its last request, which would tax the next contender."""
    processes = psutil.Process().children(recursive=True)
    deadline = time.monotonic() + _PATIENCE_S
    while _busy_cores(processes, _QUIET_S) > _QUIET_CORES:
        if time.monotonic() > deadline:
            raise BenchmarkError("an idle server keeps using the CPU, so timings would be unfair")


def _busy_cores(processes: Sequence[psutil.Process], seconds: float) -> float:
    before = sum(_cpu_seconds(processes))
    time.sleep(seconds)
    return (sum(_cpu_seconds(processes)) - before) / seconds


def _cpu_seconds(processes: Iterable[psutil.Process]) -> Iterator[float]:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield sum(process.cpu_times()[:2])
