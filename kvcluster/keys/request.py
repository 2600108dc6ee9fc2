"""A prompt, with everything that determines its KV."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    """Values are checked when it is hashed: a bad request is uncacheable, not an error."""

    tokens: Sequence[int] | Any
    """A list, or a one-dimensional numpy array or torch tensor."""
    _: KW_ONLY
    salt: str | None = None
    """Requests share blocks only when their salts are equal."""
