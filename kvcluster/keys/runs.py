"""Gives each block its place in a run, which is what one entry of the index lists.

    block id = the run's id (8 bytes) + the block's slot in it (1 byte) + the block hash

A run is 64 neighbouring blocks of a chain. It is named after its *anchor*, the block before it, or
for the first run its own first block. A page's key has the id, so whoever holds a page can list it,
wherever the rest of its chain may be.
"""

from collections.abc import Sequence

RUN_BLOCKS = 64
RUN_ID_BYTES = 8
PLACE_BYTES = RUN_ID_BYTES + 1
_SLOTS = [bytes([slot]) for slot in range(RUN_BLOCKS)]


def anchor_of(block: int) -> int:
    return max(block - block % RUN_BLOCKS - 1, 0)


def block_ids(block_hashes: Sequence[bytes]) -> list[bytes]:
    """`block_hashes` are a chain's, from its first block on."""
    ids = []
    for start in range(0, len(block_hashes), RUN_BLOCKS):
        run = block_hashes[anchor_of(start)][:RUN_ID_BYTES]
        placed = zip(_SLOTS, block_hashes[start : start + RUN_BLOCKS], strict=False)
        ids += [run + slot + block_hash for slot, block_hash in placed]
    return ids
