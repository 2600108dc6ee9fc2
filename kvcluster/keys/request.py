"""A prompt, with everything that determines its KV."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Media:
    """An image, clip or other item that stands in the prompt as placeholder tokens."""

    id: str
    """Names the processed input, its grid included: usually a digest."""
    runs: Sequence[tuple[int, int]]
    """Where its placeholders are, each as (first position, length). Text may lie between.
    The id stands for all that is in the runs, so they must not cover text."""


@dataclass(frozen=True)
class Embeddings:
    """Input embeddings that the model takes in place of those of some tokens."""

    values: Any
    """A numpy array or torch tensor of shape (positions, width)."""
    start: int = 0
    """The position of the first row. Where the prompt has no tokens of its own, use zeros."""


@dataclass(frozen=True)
class Request:
    """Values are checked when it is hashed: a bad request is uncacheable, not an error."""

    tokens: Sequence[int] | Any
    """A list, or a one-dimensional numpy array or torch tensor."""
    _: KW_ONLY
    media: Sequence[Media] = ()
    lora: str | None = None
    """A digest of the adapter's content, never its name or path: see `digest_adapter`."""
    salt: str | None = None
    """Requests share blocks only when their salts are equal."""
    embeddings: Sequence[Embeddings] = ()
