"""From vLLM's request to the `Request` that keys it."""

import itertools
import os
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from kvcluster.errors import KVClusterError, RequestHashError
from kvcluster.keys.lora import digest_adapter
from kvcluster.keys.request import Embeddings, Media, Request

_LISTED_ADAPTERS = 128


def media_item(identifier: str, position: Any) -> Media:
    """`position` is vLLM's `PlaceholderRange`."""
    # Anything else is a client's own id or a request counter, which another engine may reuse.
    identifier = (identifier or "").removeprefix("content:")  # from vLLM 0.36 on
    if not re.fullmatch(r"[0-9a-f]{64,128}", identifier):
        raise RequestHashError("a media item's id is not a digest of its content", "media")
    runs = [(first, last - first + 1) for first, last in position.extract_embeds_range()]
    return Media(identifier, runs)


def tokens_of(request: Any, num_tokens: int) -> np.ndarray:
    """Returns the first `num_tokens` or the whole prompt, whichever is longer."""
    return np.array(request.all_token_ids[: max(num_tokens, request.num_prompt_tokens)], np.int64)


def to_request(request: Any, lora: str | None, tokens: np.ndarray) -> Request:
    """Raises `RequestHashError`. The result shares nothing that vLLM will change."""
    return Request(
        tokens,
        media=[
            media_item(each.mm_hash or each.identifier, each.mm_position)
            for each in request.mm_features
        ],
        lora=lora,
        salt=request.cache_salt or None,
        embeddings=embedded_spans(request.prompt_embeds, request.prompt_is_token_ids),
    )


def embedded_spans(values: Any, are_tokens: list[bool] | None) -> list[Embeddings]:
    if values is None:
        return []
    spans, start = [], 0
    for is_token, run in itertools.groupby(are_tokens or [False] * len(values)):
        stop = start + len(list(run))
        if not is_token:
            spans.append(Embeddings(values[start:stop].clone(), start))
        start = stop
    return spans


class Adapters:
    """Content digests of an engine's LoRA adapters. Safe from many threads.

    vLLM keeps an adapter's weights by its id and its cached blocks by its name and path. Once
    the files behind either change, we cannot tell which weights made a block, and refuse it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._digests: dict[str, tuple[object, str]] = {}
        self._first_seen: dict[object, str | None] = {}
        self._named: dict[str, str | None] = {}
        self._has_changed = False

    def digest(self, lora: Any) -> str | None:
        """Of vLLM's `LoRARequest`. It reads files that are new. Raises `RequestHashError`."""
        if lora is None:
            return None
        try:  # outside the lock, which the scheduler's thread also takes
            digest: str | None = self._read(os.path.expanduser(lora.lora_path))
        except (KVClusterError, OSError):
            digest = None
        with self._lock:
            for key in (lora.lora_int_id, (lora.lora_name, lora.lora_path)):
                if self._first_seen.setdefault(key, digest) != digest:
                    self._first_seen[key] = digest = None
            self._has_changed |= self._named.pop(lora.lora_name, None) != digest
            self._named[lora.lora_name] = digest
        if digest is None or getattr(lora, "is_3d_lora_weight", False):
            raise RequestHashError(
                f"the adapter {lora.lora_name!r} is no local folder, or has changed", "lora"
            )
        return digest

    def take_changed(self) -> dict[str, str] | None:
        """The latest adapters' digests by name, or None if they are as at the last call."""
        with self._lock:
            if not self._has_changed:
                return None
            self._has_changed = False
            latest = list(self._named.items())[-_LISTED_ADAPTERS:]
        return {name: digest for name, digest in latest if digest}

    def _read(self, folder: str) -> str:
        stats = ((path.name, path.stat()) for path in sorted(Path(folder).iterdir()))
        stamp = [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats]
        known = self._digests.get(folder)
        if known is None or known[0] != stamp:
            self._digests[folder] = known = stamp, digest_adapter(folder)
        return known[1]
