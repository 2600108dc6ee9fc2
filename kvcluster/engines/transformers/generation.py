"""One keyed call: load, prefill to each boundary, generate, save."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import LogitsProcessorList

from kvcluster.client.hit import Hit
from kvcluster.client.layer_load import LayerLoad
from kvcluster.client.worker import Worker
from kvcluster.engines.transformers.caches import CACHE_ARGUMENT, CacheContents
from kvcluster.engines.transformers.calls import Call
from kvcluster.engines.transformers.prefill import ForwardTimer, prefill
from kvcluster.engines.transformers.saves import Saves, has_boundaries
from kvcluster.errors import RequestHashError, one_line
from kvcluster.metrics.counters import Counters

logger = logging.getLogger(__name__)


class _LoadFailedError(Exception):
    """Unwinds the forward pass that met it. The worker has counted why."""


class _OnePrompt:
    """A streamer for every attempt at a call. Each sends the prompt first, and only one goes on."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._has_prompt = False
        self._skips_next = False

    def start_over(self) -> None:
        self._skips_next = self._has_prompt

    def put(self, value: Any) -> None:
        if not self._skips_next:
            self._streamer.put(value)
        self._has_prompt, self._skips_next = True, False

    def end(self) -> None:
        self._streamer.end()


class Generation:
    """`report` hears of the hit and the tokens reused, again if the call starts over.

    `require_unchanged` raises `RequestHashError` if the model no longer matches the call's key.
    """

    def __init__(
        self,
        model: Any,
        worker: Worker,
        call: Call,
        *,
        layer_wise: bool,
        counters: Counters,
        report: Callable[[Hit | None, int], None],
        require_unchanged: Callable[[], None],
    ) -> None:
        self._model = model
        self._worker = worker
        self._call = call
        self._layer_wise = layer_wise
        self._counters = counters
        self._report = report
        self._require_unchanged = require_unchanged
        self._since = time.monotonic()
        self._boundaries: list[int] = []
        streamer = call.arguments.get("streamer")
        self._streamer = None if streamer is None else _OnePrompt(streamer)

    def run(self) -> Any:
        for may_load in (True, False):
            with contextlib.suppress(_LoadFailedError):
                return self._attempt(may_load)
            if self._streamer:
                self._streamer.start_over()
        # Prefill itself failed, so leave the whole call to the model, which may raise.
        arguments = self._call.arguments | ({"streamer": self._streamer} if self._streamer else {})
        return self._model.generate(**arguments)

    def _attempt(self, may_load: bool) -> Any:
        contents = CacheContents(self._model, self._worker.model, self._worker.block_size)
        saves = Saves(self._worker, self._call, contents, self._since)
        with contextlib.ExitStack() as stack:
            stack.callback(contents.stop_watching)
            try:
                self._report(None, 0)
                position = self._load(contents, stack) if may_load else 0
                timer = self._timer(position)
                for stop in self._stops(position):
                    self._advance(contents, saves, position, stop)
                    position = stop
                arguments = self._arguments(contents, saves, position, timer)
            except _LoadFailedError:
                raise
            except Exception as error:
                self._count_failure("failed_loads", error)
                raise _LoadFailedError from error
            output = self._model.generate(**arguments)
        try:
            self._require_unchanged()
            saves.finish(output)
        except Exception as error:
            self._count_failure("failed_saves", error)
        return output

    def _load(self, contents: CacheContents, stack: contextlib.ExitStack) -> int:
        """How many tokens the cache holds, or will as each layer lands."""
        with contextlib.ExitStack() as holding:
            hit, tokens = holding.enter_context(self._hold())
            self._boundaries = [hit.tokens, *hit.boundaries]
            if not tokens:
                return 0
            num_read = tokens + -tokens % self._worker.block_size
            kv = contents.make_room(tokens, num_read)
            # Several rows are copies of every layer, made before the first is computed.
            if self._layer_wise and self._call.num_rows == 1:
                contents.cache.before_use = self._waiter(hit.read_layers(kv), contents)
                stack.push(holding.pop_all())
            elif hit.read(kv) != num_read:
                raise _LoadFailedError
        self._report(hit, tokens)
        return tokens

    @contextlib.contextmanager
    def _hold(self) -> Iterator[tuple[Hit, int]]:
        """A hit, and how much of it the model can go on from."""
        call, limit = self._call, None
        while True:
            with self._worker.hold(call.request, max_tokens=limit) as hit:
                limit = call.images.resumable(hit.tokens, call.num_rows)
                if limit == hit.tokens or not has_boundaries(self._worker.model):
                    yield hit, limit
                    return

    def _waiter(self, load: LayerLoad, contents: CacheContents) -> Callable[[int], None]:
        def wait(layer: int) -> None:
            is_last = layer >= contents.layers[-1]
            if not load.wait(self._worker.model.num_layers - 1 if is_last else layer):
                raise _LoadFailedError

        return wait

    def _stops(self, position: int) -> list[int]:
        """Where prefill pauses. A boundary inside an image moves to a block's end before it."""
        call, block, stops = self._call, self._worker.block_size, set()
        if has_boundaries(self._worker.model):
            wanted = self._boundaries
        else:
            wanted = [len(call.request.tokens) - 1] if self._layer_wise else []
        for boundary in wanted:
            stop = boundary // block * block
            while (earlier := call.images.resumable(stop, call.num_rows)) != stop:
                stop = earlier // block * block
            stops.add(stop)
        return sorted(stop for stop in stops if stop > position)

    def _advance(self, contents: CacheContents, saves: Saves, start: int, stop: int) -> None:
        cache, wait = contents.cache, contents.cache.before_use
        forward = functools.partial(prefill, self._model, self._call, cache, start, stop)
        if not self._layer_wise:
            forward()
            saves.keep(stop)
            return

        def compute(write_before: Callable[[int], None]) -> None:
            def before_use(layer: int) -> None:
                write_before(layer)
                if wait:
                    wait(layer)

            cache.before_use = before_use
            forward()
            cache.before_use = None
            self._require_unchanged()

        try:
            saves.stream(stop, compute)
        except RequestHashError as error:
            self._count_failure("failed_saves", error)

    def _timer(self, position: int) -> ForwardTimer:
        num_tokens = len(self._call.request.tokens) - position
        return ForwardTimer(num_tokens, self._worker.report_prefill)

    def _arguments(
        self, contents: CacheContents, saves: Saves, position: int, timer: ForwardTimer
    ) -> dict[str, Any]:
        """For `generate` to go on from a cache of one row, which here gains the others."""
        if position and self._call.num_rows > 1:
            rows = torch.zeros(self._call.num_rows, dtype=torch.long, device=self._model.device)
            contents.cache.reorder_cache(rows)
        arguments = self._call.resuming(self._model, position) | {CACHE_ARGUMENT: contents.cache}
        processors = [*(arguments.get("logits_processor") or ()), timer]
        if has_boundaries(self._worker.model):
            processors.append(saves.after_step)
        arguments["logits_processor"] = LogitsProcessorList(processors)
        if self._streamer:
            arguments["streamer"] = self._streamer
        return arguments

    def _count_failure(self, what: str, error: Exception) -> None:
        if isinstance(error, RequestHashError):
            self._counters.add(f"{what}.{error.reason}")
        else:
            self._counters.add(f"{what}.engine")
            logger.warning("%s: %s", what.replace("_", " "), one_line(error))
