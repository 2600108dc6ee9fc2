"""Prompt embeddings as one field for each position, so that later rows change no earlier block."""

import hashlib
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster.errors import RequestHashError
from kvcluster.keys.encoding import (
    FIELD_HEADER,
    NUMBER_LIMIT,
    Tag,
    field,
    numbers_field,
    pack_numbers,
    text_field,
)
from kvcluster.keys.limits import MAX_TOKENS, require_within
from kvcluster.keys.request import Embeddings
from kvcluster.keys.values import is_integer


def embedding_fields(embeddings: Sequence[Embeddings]) -> list[tuple[int, bytes]]:
    """Each covered position with its field, in order."""
    if not isinstance(embeddings, list | tuple):
        raise _refusal(f"must be a list of Embeddings, not {type(embeddings).__name__}")
    fields = sorted(each for span in embeddings for each in _fields_of(span))
    for (position, _), (following, _) in pairwise(fields):
        if position == following:
            raise _refusal(f"overlap at position {position}")
    return fields


def _fields_of(span: Embeddings) -> list[tuple[int, bytes]]:
    if type(span) is not Embeddings:
        raise RequestHashError(f"expected Embeddings, not {type(span).__name__}", "unknown")
    dtype, rows = _raw_rows(span.values)
    if not is_integer(span.start) or not 0 <= span.start < NUMBER_LIMIT - len(rows):
        raise _refusal("must start at a position in the prompt")
    head = hashlib.sha256(
        text_field(Tag.ROW_DTYPE, dtype)
        + numbers_field(Tag.ROW_WIDTH, span.values.shape[1])
        + FIELD_HEADER.pack(Tag.ROW_BYTES, rows.shape[1])
    )
    fields = []
    for position, row in enumerate(rows, int(span.start)):
        digest = head.copy()
        digest.update(row)
        fields.append((position, field(Tag.EMBEDDING, pack_numbers(position) + digest.digest())))
    return fields


def _raw_rows(values: Any) -> tuple[str, NDArray[np.uint8]]:
    """The dtype's name, and each row's little-endian bytes."""
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it; we never do.
    is_tensor = torch is not None and isinstance(values, torch.Tensor)
    if not is_tensor and not isinstance(values, np.ndarray):
        raise _refusal(f"must be an array or a tensor, not {type(values).__name__}")
    dtype = str(values.dtype).removeprefix("torch.") if is_tensor else values.dtype.name
    if not dtype.startswith(("float", "bfloat")):
        raise _refusal(f"must be floating-point, not {dtype}")
    if values.ndim != 2 or 0 in values.shape:
        raise _refusal(f"must have the shape (positions, width), not {tuple(values.shape)}")
    require_within(len(values), MAX_TOKENS, "embeddings")
    if torch is not None and is_tensor:
        # As bytes before numpy sees them, since it has no bfloat16.
        raw = values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    else:
        raw = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view(np.uint8)
    return dtype, raw.reshape(len(values), -1)


def _refusal(problem: str) -> RequestHashError:
    return RequestHashError(f"embeddings {problem}", "embeddings")
