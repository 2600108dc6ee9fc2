"""Shards that are only their entries, over any index."""

import hashlib
import time
import uuid

from kvcluster.index.directory import Directory
from kvcluster.index.entries import writer_of
from kvcluster.index.interface import Entry, TierKind
from kvcluster.index.memory import MemoryBlocks, MemoryMembership
from kvcluster.index.opening import Index
from kvcluster.index.run_table import RunTable
from kvcluster.index.spans import Span, by_block
from kvcluster.keys.runs import block_ids
from kvcluster.protocol.records import Placement, ShardRecord

TAG, OTHER_TAG = b"\0" + b"t" * 11, b"\1" + b"u" * 11
LONG_S = 600


def memory_index(clock=time.monotonic):
    membership = MemoryMembership(clock)
    return Index("memory", membership, MemoryBlocks(membership), lambda: None)


def shard(node=0, started_at=1.0):
    return ShardRecord(
        placement=Placement(node=node, node_id="n" * 8, slot=0, gpu=None),
        incarnation=uuid.uuid4().bytes[:8],
        started_at=started_at,
        pid=1,
        socket="socket",
        tcp_address=("127.0.0.1", 1),
        block_size=16,
        timeouts={},
        geometry=None,
        ranks=(),
        stored=(),
        stats=None,
    )


def chain(*parts):
    """Each part is a name and a number of blocks. Chains share the blocks of equal first parts."""
    hashes = [b""]
    for name, count in parts:
        for _ in range(count):
            hashes.append(hashlib.sha256(hashes[-1] + str(name).encode()).digest())
    return hashes[1:]


class Lister:
    """A shard that has joined."""

    def __init__(self, index, node=0, started_at=1.0):
        self.record, self.table, self._index = shard(node, started_at), RunTable(), index
        self.writer = writer_of(self.record)
        assert index.membership.join(self.record, LONG_S)

    def entry(self, tag=TAG, tier=TierKind.CPU_POOL):
        return Entry(self.record.incarnation, tag, tier)

    def note(self, hashes, blocks=slice(None), *, is_stored=True, tag=TAG, tier=TierKind.CPU_POOL):
        self.table.note(
            tier, [tag + each for each in block_ids(hashes)[blocks]], is_stored=is_stored
        )

    def publish(self, *arguments, **options):
        self.note(*arguments, **options)
        self.send()

    def send(self):
        while writes := self.table.take(self.writer, 100):
            assert self._index.blocks.write(self.writer, writes)


def holders(index, hashes):
    """By block. `index` may also be a directory, which then remembers what it has read."""
    directory = index if isinstance(index, Directory) else Directory(index, time.monotonic)
    _, [runs] = directory.probe([Span.of(hashes, range(len(hashes)))])
    return by_block(runs)
