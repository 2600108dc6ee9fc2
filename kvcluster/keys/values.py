"""Reads the integers of a request, in whatever container they came."""

from array import array
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from kvcluster.errors import RequestHashError
from kvcluster.keys.limits import MAX_TOKENS, require_within


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def token_array(tokens: Any) -> NDArray[Any]:
    """May share memory with `tokens`. Values are not checked: a placeholder can be negative."""
    if isinstance(tokens, list | tuple | range):
        require_within(len(tokens), MAX_TOKENS, "tokens")
        for code in "Iq":  # The unsigned conversion is the faster, and nearly always enough.
            packed = array(code)
            try:
                packed.fromlist(tokens if isinstance(tokens, list) else list(tokens))
            except (TypeError, OverflowError):
                continue
            return np.frombuffer(packed, code)
        raise RequestHashError("tokens must be integers within the vocabulary", "token")
    values = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
    if values.ndim != 1 or values.dtype.kind not in "iu":
        raise RequestHashError("tokens must be one flat sequence of integers", "token")
    return values
