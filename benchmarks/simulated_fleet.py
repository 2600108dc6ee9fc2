"""Many shards in one process, each with the real publisher and directory, and no pages.

They share their connections and one copy of the membership. Left out are each shard's wait for
mail and its reads of stats, the sweep of void entries, and the engines' own connections.
"""

import itertools
import random
import threading
import time
from collections import deque
from dataclasses import replace

from benchmarks.filled_index import SHARDS_PER_NODE, hashes_of, keys_of, random_hashes, shard_record
from benchmarks.race import BenchmarkError
from benchmarks.shapes import BLOCK_SIZE
from kvcluster import Request
from kvcluster.background import Loop
from kvcluster.config.schema import Timeouts
from kvcluster.index.directory import Directory
from kvcluster.index.interface import TierKind
from kvcluster.index.opening import Index, open_index
from kvcluster.index.spans import Span, by_block
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.records import ShardRecord, ShardStats
from kvcluster.shard.publisher import Publisher

NAME = "fleet"
SYSTEM_BLOCKS = 96
REQUEST_BLOCKS = 512
SYSTEM_PROMPT = [7] * (SYSTEM_BLOCKS * BLOCK_SIZE)
_PATIENCE_S = 240


class _SharingOneCore(Timeouts):
    """A shard may wait long for its turn at the interpreter, and must not count as dead for it."""

    @property
    def lapse_s(self) -> float:
        return _PATIENCE_S


_TIMEOUTS = _SharingOneCore(index_s=60)


def conversation(shard: int, num_blocks: int) -> list[int]:
    """The tokens of the one conversation on each shard that is not made of random hashes."""
    return SYSTEM_PROMPT + [1000 + shard] * ((num_blocks - SYSTEM_BLOCKS) * BLOCK_SIZE)


class _Shard:
    def __init__(self, index: Index, record: ShardRecord, counters: Counters) -> None:
        self.record = record
        self.may_beat = threading.Event()
        self.may_beat.set()

        def describe() -> ShardRecord:
            self.may_beat.wait()
            return record

        self.publisher = Publisher(index, describe, _TIMEOUTS, counters)
        self.directory = Directory(index, time.monotonic)
        self.seeds: deque[int] = deque()
        """Of its conversations, oldest first."""


class SimulatedFleet:
    """Every shard holds the system prompt, and conversations of 8k tokens that begin with it."""

    def __init__(self, url: str, num_shards: int, num_blocks: int) -> None:
        self._index, self._counters = open_index(url, NAME, _TIMEOUTS.index_s), Counters()
        self._directory = Directory(self._index, time.monotonic)
        self._seeds, self._chance = itertools.count(), random.Random(0)
        records = (_with_stats(shard_record(NAME, n), num_shards) for n in range(num_shards))
        self._shards = [_Shard(self._index, each, self._counters) for each in records]
        self._system = hashes_of(self._shards[0].record, Request(SYSTEM_PROMPT))
        for number, shard in enumerate(self._shards):
            chain = hashes_of(shard.record, Request(conversation(number, REQUEST_BLOCKS // 2)))
            shard.publisher.note(TierKind.GPU_POOL, keys_of(shard.record, chain), is_stored=True)
            left = num_blocks // num_shards - len(chain)
            for _ in range(max(round(left / (REQUEST_BLOCKS - SYSTEM_BLOCKS)), 1)):
                self._save(shard)
        for shard in self._shards:
            shard.publisher.start()
            self._await(shard)
        self._polls = Loop("poll", self._poll)
        self._polls.start(at_once=True)
        self._traffic: Loop | None = None

    def serve(self, count: int, num_shards: int | None = None) -> None:
        """Each request extends a conversation that another shard holds. Its shard asks the index
        twice, to confirm and to load, saves as many blocks, and evicts its oldest conversation."""
        for _ in range(count):
            shard, holder = (self._chance.choice(self._shards[:n]) for n in (num_shards, None))
            chain = self._chain(holder.seeds[-1], REQUEST_BLOCKS // 2)
            chain += random_hashes(self._chance, REQUEST_BLOCKS // 2)
            shard.directory.adopt(self._directory.last_known())
            for _ in range(2):
                span = Span.of(chain, range(SYSTEM_BLOCKS, REQUEST_BLOCKS))
                listed = by_block(shard.directory.probe([span])[1][0])
            self._counters.add("hits", all(listed[: REQUEST_BLOCKS // 2 - SYSTEM_BLOCKS]))
            self._save(shard)
            self._note(shard, shard.seeds.popleft(), is_stored=False)
            shard.publisher.sync(wait=True)
            self._counters.add("requests")

    def hush(self, num_awake: int) -> None:
        """Holds up the heartbeats of all shards but so many, so that other costs show alone."""
        for number, shard in enumerate(self._shards):
            shard.may_beat.set() if number < num_awake else shard.may_beat.clear()
        time.sleep(_TIMEOUTS.heartbeat_s)

    def start_traffic(self, rate: float) -> None:
        due = itertools.count(time.monotonic(), 1 / rate)

        def step() -> float:
            self.serve(1)
            return max(next(due) - time.monotonic(), 0)

        self._traffic = Loop("traffic", step)
        self._traffic.start(at_once=True)

    def stop_traffic(self) -> None:
        if self._traffic:
            self._traffic.close()

    def counters(self) -> dict[str, int]:
        return self._counters.snapshot()

    def await_rebuilds(self, count: int) -> None:
        """Returns once there have been so many, and every shard has sent all that it holds."""
        deadline = time.monotonic() + _PATIENCE_S
        while self.counters().get("index_rebuilds", 0) < count and time.monotonic() < deadline:
            time.sleep(0.05)
        for shard in self._shards:
            self._await(shard)

    def close(self) -> None:
        self._polls.close()

    def _await(self, shard: _Shard) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while shard.publisher.failure or shard.publisher.is_behind:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"a shard did not publish: {shard.publisher.failure}")
            time.sleep(0.002)

    def _poll(self) -> float:
        """The shards share one copy of the membership, which each checks at every heartbeat."""
        began_at = time.monotonic()
        for _ in range(sum(each.may_beat.is_set() for each in self._shards) // 16):
            self._directory.probe([])
        return max(began_at + _TIMEOUTS.heartbeat_s / 16 - time.monotonic(), 0)

    def _save(self, shard: _Shard) -> None:
        shard.seeds.append(next(self._seeds))
        self._note(shard, shard.seeds[-1], is_stored=True)

    def _note(self, shard: _Shard, seed: int, *, is_stored: bool) -> None:
        keys = keys_of(shard.record, self._chain(seed, REQUEST_BLOCKS))[SYSTEM_BLOCKS:]
        shard.publisher.note(TierKind.GPU_POOL, keys, is_stored=is_stored)

    def _chain(self, seed: int, num_blocks: int) -> list[bytes]:
        return self._system + random_hashes(random.Random(seed), num_blocks - SYSTEM_BLOCKS)


def _with_stats(record: ShardRecord, num_shards: int) -> ShardRecord:
    """Each has measured its own prefill, and its link to every node."""
    chance, nodes = random.Random(record.incarnation), range(-(-num_shards // SHARDS_PER_NODE))
    stats = ShardStats(
        pool_bytes=0,
        used_bytes=0,
        pages=0,
        leases=0,
        nccl_links=0,
        counters={},
        link_bytes_per_s={f"node{node}": chance.uniform(1e10, 2e10) for node in nodes},
        prefill_tokens_per_s={record.ranks[0].worker: chance.uniform(3e4, 3.4e4)},
    )
    return replace(record, stats=stats)
