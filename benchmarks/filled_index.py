"""A deployment's index in a real Redis, written as shards write it, with no shards behind it."""

import random
import time
from collections.abc import Sequence

from benchmarks.shapes import BLOCK_SIZE, LLAMA_8B, model_of
from kvcluster.client.identity import Identity
from kvcluster.config.schema import Timeouts
from kvcluster.index.directory import Directory
from kvcluster.index.entries import writer_of
from kvcluster.index.interface import INCARNATION_BYTES, TierKind
from kvcluster.index.opening import open_index
from kvcluster.index.run_table import RunTable
from kvcluster.index.spans import Span, by_block
from kvcluster.keys.hasher import BlockHasher
from kvcluster.keys.parallel import Rank
from kvcluster.keys.ranks import RankHasher
from kvcluster.keys.request import Request
from kvcluster.keys.runs import block_ids
from kvcluster.pool.parts import RankLayout
from kvcluster.protocol.records import Placement, ShardRecord

BATCH_BLOCKS = 1024
SHARDS_PER_NODE = 8
_TTL_S = 3000.0


class FilledIndex:
    """Each shard has one worker. `prompts` are spread over the shards, among random blocks."""

    def __init__(
        self, url: str, name: str, num_shards: int, num_blocks: int, prompts: Sequence[Request]
    ) -> None:
        self.name = name
        self.index = open_index(url, name, timeout_s=60)
        self.directory = Directory(self.index, time.monotonic)
        self._random = random.Random(name)
        self.shards = [shard_record(name, number) for number in range(num_shards)]
        self._tables = [RunTable() for _ in self.shards]
        for record in self.shards:
            self.index.membership.join(record, _TTL_S)
        for number, prompt in enumerate(prompts):
            hashes = self.hashes(prompt)
            self.publish(number % num_shards, hashes)
            num_blocks -= len(hashes)
        for number, start in enumerate(range(0, num_blocks, BATCH_BLOCKS)):
            filler = random_hashes(self._random, min(BATCH_BLOCKS, num_blocks - start))
            self.publish(number % num_shards, filler)

    def hashes(self, request: Request) -> list[bytes]:
        return hashes_of(self.shards[0], request)

    def heartbeat(self, shard: int) -> None:
        self.index.membership.heartbeat(self.shards[shard], _TTL_S)
        self.index.blocks.is_intact(writer_of(self.shards[shard]))

    def publish(
        self, shard: int, chain: list[bytes], first: int = 0, *, is_stored: bool = True
    ) -> None:
        """Lists the chain's blocks from that one on, or unlists them."""
        table, record = self._tables[shard], self.shards[shard]
        table.note(TierKind.GPU_POOL, keys_of(record, chain)[first:], is_stored=is_stored)
        while writes := table.take(writer_of(record), 256):
            self.index.blocks.write(writer_of(record), writes)

    def survey(self, chain: list[bytes], first: int = 0) -> int:
        """Asks who has each block, as a shard does. Returns how many are listed."""
        _, [runs] = self.directory.probe([Span.of(chain, range(first, len(chain)))])
        return sum(map(bool, by_block(runs)))

    def close(self) -> None:
        self.index.close()


def random_hashes(chance: random.Random, count: int) -> list[bytes]:
    joined = chance.randbytes(32 * count)
    return [joined[at : at + 32] for at in range(0, len(joined), 32)]


def hashes_of(shard: ShardRecord, request: Request) -> list[bytes]:
    hashes = BlockHasher(shard.ranks[0].profile.namespace).hash(request)
    return hashes.first(hashes.num_blocks)


def keys_of(shard: ShardRecord, chain: list[bytes]) -> list[bytes]:
    return RankHasher(shard.ranks[0].slice_tags[0]).keys(block_ids(chain))


def shard_record(deployment: str, number: int) -> ShardRecord:
    model, (node, slot) = model_of(LLAMA_8B), divmod(number, SHARDS_PER_NODE)
    identity = Identity(
        name=f"worker-{number}",
        model=model,
        rank=Rank(),
        block_size=BLOCK_SIZE,
        endpoint=None,
        labels={},
        adapters={},
    )
    attachment = identity.attachment(RankLayout.of(model, BLOCK_SIZE, Rank()))
    return ShardRecord(
        placement=Placement(node=node, node_id=f"{node:08x}", slot=slot, gpu=f"GPU-{number}"),
        incarnation=random.Random(f"{deployment}/{number}").randbytes(INCARNATION_BYTES),
        started_at=0.0,
        pid=0,
        socket=f"{deployment}-{number}",
        tcp_address=("127.0.0.1", 0),
        block_size=BLOCK_SIZE,
        timeouts=Timeouts(index_s=10).model_dump(),
        geometry=attachment.geometry,
        ranks=(attachment.rank,),
        stored=(attachment.rank.profile,),
        stats=None,
    )
