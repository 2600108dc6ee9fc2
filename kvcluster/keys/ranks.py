"""From a block's id, which no rank affects, to the key of one rank's page of that block.

key = slice tag (group number, then 11 bytes of the slice's digest) + block id (see runs.py)
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from kvcluster.keys.encoding import Tag, numbers_field, text_field

SLICE_TAG_BYTES = 12
PLANAR_LAYOUT = "planar"
"""Layer 0's K rows, its V rows, layer 1's K rows, and so on; a row is one token's heads."""


@dataclass(frozen=True, kw_only=True)
class Slice:
    """The part of one layer group that a rank holds. Equal slices hold the same bytes."""

    group: int
    layers: tuple[int, ...]
    heads: tuple[int, int] = (0, 1)
    """(i, n): the i-th of n equal ranges of the group's heads."""
    context: tuple[int, int, int] = (0, 1, 0)
    """(i, n, t): of every n runs of t tokens, the i-th. With n = 1, t is 0."""
    layout: str = PLANAR_LAYOUT

    def tag(self) -> bytes:
        fields = (
            text_field(Tag.LAYOUT, self.layout),
            numbers_field(Tag.LAYERS, *self.layers),
            numbers_field(Tag.HEADS, *self.heads),
            numbers_field(Tag.CONTEXT_SHARE, *self.context),
        )
        digest = hashlib.sha256(b"".join(fields)).digest()
        return bytes([self.group]) + digest[: SLICE_TAG_BYTES - 1]


class RankHasher:
    """Derives the storage keys of one slice."""

    def __init__(self, tag: bytes) -> None:
        self.tag = tag

    def keys(self, block_ids: Iterable[bytes]) -> list[bytes]:
        tag = self.tag
        return [tag + block_id for block_id in block_ids]


def group_of(key: bytes) -> int:
    return key[0]


def groups_of(keys: Iterable[bytes]) -> list[int]:
    return [key[0] for key in keys]


def split_key(key: bytes) -> tuple[bytes, bytes]:
    """The slice tag and the block id."""
    return key[:SLICE_TAG_BYTES], key[SLICE_TAG_BYTES:]
