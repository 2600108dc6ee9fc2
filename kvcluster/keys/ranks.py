"""From a block's hash, which no rank affects, to the key of one rank's page of that block.

storage key = slice tag (group number, then 11 bytes of the slice's digest) + block hash
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvcluster.keys.encoding import Tag, numbers_field, text_field
from kvcluster.model.groups import LayerGroup

SLICE_TAG_BYTES = 12
PLANAR_LAYOUT = "planar"
"""Layer 0's K rows, its V rows, layer 1's K rows, and so on; a row is one token's heads."""


@dataclass(frozen=True, kw_only=True)
class Slice:
    """The part of one layer group that a rank holds."""

    group: int
    layers: tuple[int, ...]
    heads: tuple[int, int]
    """The first head, and one past the last."""
    layout: str = PLANAR_LAYOUT

    @classmethod
    def whole(cls, number: int, group: LayerGroup) -> "Slice":
        return cls(group=number, layers=group.layers, heads=(0, group.kv_heads))

    def tag(self) -> bytes:
        fields = (
            text_field(Tag.LAYOUT, self.layout),
            numbers_field(Tag.LAYERS, *self.layers),
            numbers_field(Tag.HEADS, *self.heads),
        )
        digest = hashlib.sha256(b"".join(fields)).digest()
        return bytes([self.group]) + digest[: SLICE_TAG_BYTES - 1]


class RankHasher:
    """Derives the storage keys of one rank, which has a slice of each group."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        self.tags = [each.tag() for each in slices]

    def keys(self, block_hashes: Iterable[bytes]) -> list[bytes]:
        """Block by block, and within a block slice by slice."""
        return [tag + block_hash for block_hash in block_hashes for tag in self.tags]


def group_of(key: bytes) -> int:
    return key[0]


def split_key(key: bytes) -> tuple[bytes, bytes]:
    """The slice tag and the block hash."""
    return key[:SLICE_TAG_BYTES], key[SLICE_TAG_BYTES:]
