"""How blocks are listed: in a run's slots where they can be, and singly where they cannot.

    key     a run's id                                   12 bytes of a block's hash
    field   writer + tier + slice tag                    the same
    value   64 slots of 4 bytes, and 4 bytes of flag     empty

A slot has the start of its block's hash, or zeros. Prompts that part within a run want the same
slots, so the later ones' blocks are listed singly, and the flag tells readers to look for those.
A *writer* is one term of one incarnation. A shard takes a new term to void all that it has written.
"""

from functools import lru_cache

from kvcluster.index.interface import INCARNATION_BYTES, Entry, TierKind
from kvcluster.keys.runs import RUN_BLOCKS
from kvcluster.protocol.records import ShardRecord

SLOT_BYTES = 4
EMPTY_SLOT = bytes(SLOT_BYTES)
SLOTS_BYTES = RUN_BLOCKS * SLOT_BYTES
NO_SINGLES, HAS_SINGLES = EMPTY_SLOT, b"\1\0\0\0"
SINGLE_KEY_BYTES = 12
WRITER_BYTES = INCARNATION_BYTES + 4
KEEP_S = 3600
"""A key that nobody writes expires after this, so a deployment that dies whole leaves nothing."""


def writer_of(shard: ShardRecord) -> bytes:
    return shard.incarnation + shard.term.to_bytes(WRITER_BYTES - INCARNATION_BYTES)


@lru_cache(maxsize=1 << 14)
def entry_of(field: bytes) -> Entry:
    tier, tag = field[WRITER_BYTES], field[WRITER_BYTES + 1 :]
    return Entry(field[:INCARNATION_BYTES], tag, TierKind(tier))


def in_every_tier(field: bytes) -> list[bytes]:
    return [field[:WRITER_BYTES] + bytes([tier]) + field[WRITER_BYTES + 1 :] for tier in TierKind]
