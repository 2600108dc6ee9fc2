"""A deployment's index in a real Redis, written as shards write it, with no shards behind it."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.shapes import BLOCK_SIZE, LLAMA_8B, model_of
from benchmarks.vllm_server import Child, free_port
from kvcluster.client.identity import Identity
from kvcluster.config.schema import Timeouts
from kvcluster.deploy.local import find_redis_server
from kvcluster.errors import ConfigError
from kvcluster.index.interface import INCARNATION_BYTES, Batch, TierKind
from kvcluster.index.redis_index import RedisIndex
from kvcluster.index.redis_server import RedisServer
from kvcluster.keys.hasher import BlockHasher
from kvcluster.keys.parallel import Rank
from kvcluster.keys.ranks import RankHasher
from kvcluster.keys.request import Request
from kvcluster.pool.parts import RankLayout
from kvcluster.protocol.records import Placement, ShardRecord

BATCH_BLOCKS = 1024
_TTL_S = 3000.0
_SHARDS_PER_NODE = 8


@contextlib.contextmanager
def private_redis(folder: Path) -> Iterator[str]:
    program, port = find_redis_server(), free_port()
    if program is None:
        raise ConfigError("this benchmark needs redis-server or valkey-server; run make setup")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with Child([*command, "--dir", str(folder)], port, folder / "redis.log") as server:
        yield f"redis://127.0.0.1:{server.wait().port}/0"


class FilledIndex:
    """Each shard has one worker. `prompts` are spread over the shards, among random blocks."""

    def __init__(
        self, url: str, name: str, num_shards: int, num_blocks: int, prompts: Sequence[Request]
    ) -> None:
        self.name = name
        self.server = RedisServer(url, timeout_s=60)
        self.index = RedisIndex(self.server, name)
        self._random = random.Random(name)
        self._shards = [self._record(number) for number in range(num_shards)]
        self._num_batches = [0] * num_shards
        rank = self._shards[0].ranks[0]
        self._hasher = BlockHasher(rank.profile.namespace)
        self._keys = RankHasher(rank.slice_tags[0]).keys
        for shard in range(num_shards):
            self.heartbeat(shard)
        for number, prompt in enumerate(prompts):
            hashes = self.hashes(prompt)
            self.publish(number % num_shards, added=hashes)
            num_blocks -= len(hashes)
        for number, start in enumerate(range(0, num_blocks, BATCH_BLOCKS)):
            filler = self.random_hashes(min(BATCH_BLOCKS, num_blocks - start))
            self.publish(number % num_shards, added=filler)

    def hashes(self, request: Request) -> list[bytes]:
        hashes = self._hasher.hash(request)
        return hashes.first(hashes.num_blocks)

    def random_hashes(self, count: int) -> list[bytes]:
        return [self._random.randbytes(32) for _ in range(count)]

    def heartbeat(self, shard: int) -> None:
        self.index.sweep()
        self.index.heartbeat(self._shards[shard], _TTL_S)

    def publish(
        self, shard: int, added: Sequence[bytes] = (), removed: Sequence[bytes] = ()
    ) -> None:
        record = self._shards[shard]
        for start in range(0, max(len(added), len(removed)), BATCH_BLOCKS):
            some = slice(start, start + BATCH_BLOCKS)
            self._num_batches[shard] += 1
            batch = Batch(
                number=self._num_batches[shard],
                tier=TierKind.GPU_POOL,
                added=self._keys(added[some]),
                removed=self._keys(removed[some]),
            )
            if not self.index.publish(record.name, record.incarnation, batch):
                raise ConfigError(f"the index refused a batch from {record.name}")

    def close(self) -> None:
        self.server.client.close()

    def _record(self, number: int) -> ShardRecord:
        model, (node, slot) = model_of(LLAMA_8B), divmod(number, _SHARDS_PER_NODE)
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
            incarnation=self._random.randbytes(INCARNATION_BYTES),
            started_at=0.0,
            pid=0,
            socket=f"{self.name}-{number}",
            tcp_address=("127.0.0.1", 0),
            block_size=BLOCK_SIZE,
            timeouts=Timeouts(index_s=10).model_dump(),
            geometry=attachment.geometry,
            ranks=(attachment.rank,),
            stored=(attachment.rank.profile,),
            stats=None,
        )
