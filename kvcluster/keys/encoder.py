"""Checks one request and gives its canonical bytes, for its tokens whole or in pieces."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster.errors import RequestHashError
from kvcluster.keys.embeddings import embedding_fields
from kvcluster.keys.encoding import NUMBER_LIMIT, Tag, numbers_field, text_field
from kvcluster.keys.limits import MAX_TEXT_LENGTH, MAX_TOKENS, require_within
from kvcluster.keys.media import MediaLayout
from kvcluster.keys.namespace import Namespace
from kvcluster.keys.request import Request
from kvcluster.keys.values import token_array

_position = itemgetter(0)


class RequestEncoder:
    """Takes all of a request but its tokens, which each call is given with their position."""

    def __init__(self, namespace: Namespace, request: Request) -> None:
        if type(request) is not Request:
            # A subclass may carry a feature that changes KV and that we would not hash.
            raise RequestHashError(f"expected a Request, not {type(request).__name__}", "unknown")
        self._namespace = namespace
        self.head = _salt_field(request.salt) + _lora_field(request.lora)
        self._media = MediaLayout(request.media, namespace.vocab_size)
        embedded = embedding_fields(request.embeddings)
        self._embeddings_stop = embedded[-1][0] + 1 if embedded else 0
        # The sort is stable, so at one position a media field comes before an embedding.
        self._fields = sorted(self._media.fields + embedded, key=_position)
        self._covered: set[int] = set()

    def check_length(self, num_tokens: int) -> None:
        """For the end of a prompt, when nothing may reach past it."""
        self._check_rope(num_tokens)
        if self._media.stop > num_tokens:
            raise RequestHashError(
                f"a media run ends at {self._media.stop}, past the {num_tokens} tokens", "media"
            )
        if self._embeddings_stop > num_tokens:
            raise RequestHashError(
                f"embeddings end at {self._embeddings_stop}, past the {num_tokens} tokens",
                "embeddings",
            )

    def key_tokens(self, tokens: Any, start: int = 0) -> NDArray[Any]:
        """For the tokens at `start` and on: equal to that slice of the whole's key tokens."""
        values = token_array(tokens)
        stop = start + len(values)
        require_within(stop, MAX_TOKENS, "tokens")
        self._check_rope(stop)
        runs = list(self._media.within(start, stop))
        if not runs:
            self._check_text(values)
            return values
        is_text = np.ones(len(values), bool)
        keyed = values.astype(np.uint32)
        for low, high, key_token in runs:
            is_text[low:high] = False
            keyed[low:high] = np.arange(key_token, key_token + high - low)
        self._check_text(values[is_text])
        self._note_covered_text(values, ~is_text, start)
        return keyed

    def lead(self, key_tokens: NDArray[Any]) -> bytes:
        """The bytes of the first `lookahead` tokens. Blocks are cut from those after them, so that
        each block's hash covers as many tokens past its end."""
        size = self._namespace.lookahead
        return self._pieces(key_tokens[:size], 0, size)[0] if size else b""

    def blocks(self, key_tokens: NDArray[Any], start: int) -> tuple[bytes, Sequence[int]]:
        """The bytes of the whole blocks from the position `start`, and where each block ends."""
        return self._pieces(key_tokens, start, self._namespace.block_size)

    def _pieces(
        self, key_tokens: NDArray[Any], start: int, block_size: int
    ) -> tuple[bytes, Sequence[int]]:
        num_blocks = len(key_tokens) // block_size
        num_tokens = num_blocks * block_size
        rows = np.empty((num_blocks, 2 + block_size), "<u4")
        rows[:, :2] = Tag.TOKENS, 4 * block_size
        rows[:, 2:] = key_tokens[:num_tokens].reshape(num_blocks, block_size)
        body, stride = rows.tobytes(), 4 * (2 + block_size)
        low, high = (bisect_left(self._fields, start + n, key=_position) for n in (0, num_tokens))
        if low == high:
            return body, range(stride, len(body) + 1, stride)
        parts, copied, sizes = [], 0, np.full(num_blocks, stride)
        for position, extra in self._fields[low:high]:
            block = (position - start) // block_size
            parts += [body[copied : block * stride], extra]
            copied = block * stride
            sizes[block] += len(extra)
        return b"".join([*parts, body[copied:]]), sizes.cumsum().tolist()

    def _note_covered_text(self, values: NDArray[Any], in_run: NDArray[Any], start: int) -> None:
        """A run that was drawn too long must not hide the text under it."""
        if placeholders := self._namespace.placeholder_tokens:
            is_word = (values >= 0) & (values < (self._namespace.vocab_size or 0))
            for index in np.flatnonzero(in_run & is_word & ~np.isin(values, placeholders)).tolist():
                if (position := start + index) not in self._covered:
                    self._covered.add(position)
                    extra = numbers_field(Tag.COVERED_TEXT, position, int(values[index]))
                    insort(self._fields, (position, extra), key=_position)

    def _check_rope(self, num_tokens: int) -> None:
        stable = self._namespace.max_stable_tokens
        if stable is not None and num_tokens > stable:
            raise RequestHashError(f"past {stable} tokens, RoPE varies with the length", "rope")

    def _check_text(self, text: NDArray[Any]) -> None:
        if not len(text):
            return
        lowest, highest = int(text.min()), int(text.max())
        for token in self._namespace.placeholder_tokens:
            if lowest <= token <= highest and (text == token).any():
                raise RequestHashError(
                    f"the placeholder token {token} is outside every media run", "placeholder"
                )
        limit = self._namespace.vocab_size or NUMBER_LIMIT
        if lowest < 0 or highest >= limit:
            token = lowest if lowest < 0 else highest
            raise RequestHashError(f"token {token} is outside the vocabulary of {limit}", "token")


def _salt_field(salt: object) -> bytes:
    if salt is None:
        return b""
    if not isinstance(salt, str):
        raise RequestHashError(f"salt must be text, not {type(salt).__name__}", "salt")
    require_within(len(salt), MAX_TEXT_LENGTH, "characters of salt")
    return text_field(Tag.SALT, salt)


def _lora_field(lora: object) -> bytes:
    if lora is None:
        return b""
    if not isinstance(lora, str) or not lora:
        raise RequestHashError("lora must be the digest of an adapter's content, as text", "lora")
    require_within(len(lora), MAX_TEXT_LENGTH, "characters of lora")
    return text_field(Tag.LORA, lora)
