"""Hashes a request into block hashes, the same on every rank and in every process."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster.errors import RequestHashError, one_line
from kvcluster.keys.encoding import Tag, field, text_field
from kvcluster.keys.namespace import Namespace
from kvcluster.keys.request import Request


class BlockHashes:
    """A request's canonical bytes. A digest is taken only for the blocks asked for."""

    def __init__(
        self, head: bytes, body: bytes, ends: Sequence[int], num_tokens: int, block_size: int
    ) -> None:
        self._head = head
        self._body = memoryview(body)
        self._ends = ends
        self.num_tokens = num_tokens
        self.num_blocks = len(ends)
        self.num_loadable_blocks = max(num_tokens - 1, 0) // block_size
        """An engine must compute the last token itself, to have its logits."""

    def at(self, blocks: Iterable[int]) -> list[bytes]:
        """The hashes of these blocks, which must ascend."""
        running = hashlib.sha256(self._head)
        update, digest, body, ends = running.update, running.digest, self._body, self._ends
        hashes, start = [], 0
        for block in blocks:
            end = ends[block]
            update(body[start:end])
            hashes.append(digest())
            start = end
        return hashes

    def first(self, num_blocks: int) -> list[bytes]:
        return self.at(range(num_blocks))


class BlockHasher:
    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self._head = field(Tag.NAMESPACE, namespace.digest())

    def hash(self, request: Request) -> BlockHashes:
        """Raises `RequestHashError`, and nothing else, for a request that it cannot key."""
        try:
            return self._hash(request)
        except RequestHashError:
            raise
        except Exception as error:
            raise RequestHashError(f"cannot hash the request: {one_line(error)}") from error

    def _hash(self, request: Request) -> BlockHashes:
        if type(request) is not Request:
            # A subclass may carry a feature that changes KV and that we would not hash.
            raise RequestHashError(f"expected a Request, not {type(request).__name__}", "unknown")
        if request.media or request.lora is not None:
            raise RequestHashError("media and adapters have no keys yet", "unknown")
        tokens = self._checked_tokens(request.tokens)
        head = self._head
        if request.salt is not None:
            if not isinstance(request.salt, str):
                raise RequestHashError(
                    f"salt must be text, not {type(request.salt).__name__}", "salt"
                )
            head += text_field(Tag.SALT, request.salt)
        block_size = self.namespace.block_size
        num_blocks = len(tokens) // block_size
        fields = np.empty((num_blocks, 2 + block_size), "<u4")
        fields[:, :2] = Tag.TOKENS, 4 * block_size
        fields[:, 2:] = tokens[: num_blocks * block_size].reshape(num_blocks, block_size)
        stride = 4 * (2 + block_size)
        ends = range(stride, stride * num_blocks + 1, stride)
        return BlockHashes(head, fields.tobytes(), ends, len(tokens), block_size)

    def _checked_tokens(self, given: Any) -> NDArray[Any]:
        tokens = _as_array(given)
        limit = self.namespace.vocab_size or 1 << 32
        if len(tokens) and not 0 <= int(tokens.min()) <= int(tokens.max()) < limit:
            raise RequestHashError(f"a token is outside the vocabulary of {limit}", "token")
        stable = self.namespace.max_stable_tokens
        if stable is not None and len(tokens) > stable:
            raise RequestHashError(f"past {stable} tokens, RoPE varies with the length", "rope")
        return tokens


def _as_array(tokens: Any) -> NDArray[Any]:
    if isinstance(tokens, list | tuple | range):
        try:
            return np.frombuffer(array("I", tokens), np.uint32)
        except (TypeError, OverflowError):
            raise RequestHashError("tokens must be integers from 0 up", "token") from None
    values = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
    if values.ndim != 1 or values.dtype.kind not in "iu":
        raise RequestHashError("tokens must be one flat sequence of integers", "token")
    return values
