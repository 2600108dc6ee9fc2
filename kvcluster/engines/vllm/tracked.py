"""What the scheduler half remembers about a request."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvcluster.engines.vllm.matching import Match
from kvcluster.engines.vllm.requests import Adapters, to_request, tokens_of
from kvcluster.keys.request import Request
from kvcluster.protocol.engine import Confirmed


@dataclass(eq=False)
class Tracked:
    request: Any
    began_at: float = field(default_factory=time.monotonic)

    answer: Future[Match] | None = None
    asked_at: float = 0.0
    hit: Confirmed = field(default_factory=Confirmed)
    """What its latest lookup found."""
    promised: tuple[int, Request] | None = None
    """Where the load that vLLM has just been offered would start, and its keys."""
    may_load: bool = True
    is_loaded_by_us: bool = False
    """And not by another connector."""
    miss_counter: str = "misses.engine"
    """What it counts as, if nothing is loaded for it."""
    is_counted: bool = False

    has_run: bool = False
    """Its blocks hold what `num_computed_tokens` says, which is not so while it loads."""
    may_save: bool = True
    """False once its blocks may be wrong, until vLLM gives it others."""
    saved_blocks: int = 0
    _prompt: Any = ()

    def keyed(self, adapters: Adapters, num_tokens: int) -> Request | None:
        """As `to_request`, but None for one that cannot be keyed, which its lookup has counted."""
        request = self.request
        try:
            # A long prompt is keyed for each chunk, and converting it takes milliseconds.
            if len(self._prompt) != request.num_prompt_tokens:
                self._prompt = tokens_of(request, 0)
            is_prompt = num_tokens <= len(self._prompt)
            tokens = self._prompt if is_prompt else tokens_of(request, num_tokens)
            return to_request(request, adapters.digest(request.lora_request), tokens)
        except Exception:
            return None
