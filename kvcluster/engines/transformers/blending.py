"""Builds one call's cache from documents that were cached alone (CacheBlend).

The only KV saved here is a document's own, computed from position 0 in a cache of its own. That
is the exact KV of a prompt that starts with the document. The spliced cache is never saved.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kvcluster.client.worker import Worker
from kvcluster.engines.transformers.blend_options import BlendOptions
from kvcluster.engines.transformers.caches import CACHE_ARGUMENT, CacheContents, Tensors
from kvcluster.engines.transformers.calls import Call
from kvcluster.engines.transformers.prefill import prefill
from kvcluster.engines.transformers.splicing import Splice
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters


@dataclass(frozen=True, kw_only=True)
class Blended:
    arguments: dict[str, Any]
    """For `generate` to go on from the spliced cache."""
    exact_tokens: int
    blended_tokens: int
    pulled_bytes: dict[str, int]


class Blending:
    """`require_unchanged` raises `RequestHashError` if the model no longer matches its key."""

    def __init__(
        self,
        model: Any,
        worker: Worker,
        call: Call,
        *,
        counters: Counters,
        require_unchanged: Callable[[], None],
    ) -> None:
        self._model = model
        self._worker = worker
        self._call = call
        self._counters = counters
        self._require_unchanged = require_unchanged
        self._since = time.monotonic()
        self._pulled_bytes: Counter[str] = Counter()

    def prepare(self, options: BlendOptions) -> Blended | None:
        """None if no document has a block to move, so that the exact path is as fast."""
        call, spans = self._call, self._whole_blocks(options.documents)
        if not spans or spans[-1].start == 0:
            return None
        stop, contents = spans[-1].stop, self._new_contents()
        with self._worker.hold(call.request) as hit:
            if hit.tokens >= stop:
                return None
            self._pulled_bytes.update(hit.pulled_bytes)
            kv = contents.make_room(stop, stop)
            num_exact = hit.read(kv)
        splice = Splice(self._model, call.arguments["input_ids"][:, :stop], kv, num_exact)
        for span in spans:
            if span.stop > num_exact:
                splice.place(self._document(span), span)
        num_kept, num_redone = splice.mend(options.recompute)
        contents.stop_watching()
        if call.num_rows > 1:
            rows = torch.zeros(call.num_rows, dtype=torch.long, device=self._model.device)
            contents.cache.reorder_cache(rows)
        self._counters.add("blend.calls")
        self._counters.add("blend.kept_tokens", num_kept)
        self._counters.add("blend.recomputed_tokens", num_redone)
        return Blended(
            arguments=call.arguments | {CACHE_ARGUMENT: contents.cache},
            exact_tokens=num_exact,
            blended_tokens=num_kept,
            pulled_bytes=dict(self._pulled_bytes),
        )

    def _whole_blocks(self, documents: tuple[range, ...]) -> list[range]:
        """The part of each that can be cached. `generate` must be left the prompt's last token."""
        block, last = self._worker.block_size, len(self._call.request.tokens) - 1
        lengths = ((each.start, min(each.stop, last) - each.start) for each in documents)
        return [range(start, start + n - n % block) for start, n in lengths if n >= block]

    def _document(self, span: range) -> list[Tensors]:
        """Its KV at position 0. What no shard has is computed and saved."""
        # A load never covers a request's last token, so take the one after the span too.
        ids = self._call.arguments["input_ids"][:, span.start : span.stop + 1]
        request, contents, num_loaded = Request(ids[0].tolist()), self._new_contents(), 0
        with self._worker.hold(request) as hit:
            self._pulled_bytes.update(hit.pulled_bytes)
            if hit.tokens:
                num_loaded = hit.read(contents.make_room(hit.tokens, hit.tokens))
        if num_loaded == len(span):
            return contents.all_tensors(len(span), {})
        if not num_loaded:  # a failed read may have left anything
            contents = self._new_contents()
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        alone = dataclasses.replace(self._call, request=request, arguments=arguments)
        prefill(self._model, alone, contents.cache, num_loaded, len(span))
        self._counters.add("blend.missed_tokens", len(span) - num_loaded)
        self._require_unchanged()
        kv = contents.all_tensors(len(span), {})
        self._worker.save(request, kv, tokens=len(span), since=self._since)
        return kv

    def _new_contents(self) -> CacheContents:
        return CacheContents(self._model, self._worker.model, self._worker.block_size)
