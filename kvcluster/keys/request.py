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
    """Where its placeholders are, each as (first position, length). Text may lie between."""


@dataclass(frozen=True)
class Request:
    """Values are checked when it is hashed: a bad request is uncacheable, not an error."""

    tokens: Sequence[int] | Any
    """A list, or a one-dimensional numpy array or torch tensor."""
    _: KW_ONLY
    media: Sequence[Media] = ()
    lora: str | None = None
    """A digest of the adapter's content, never its name or path."""
    salt: str | None = None
    """Requests share blocks only when their salts are equal."""
