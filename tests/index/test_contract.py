"""One contract for every index."""

import dataclasses
import hashlib
import time
import uuid

import pytest

from kvcluster.index.interface import Batch, Entry, Index, TierKind
from kvcluster.index.memory import MemoryIndex
from kvcluster.index.opening import open_index
from kvcluster.protocol.records import Placement, ShardRecord, ShardStats
from kvcluster.rpc.calls import serve
from tests.builders import eventually

TAG, OTHER_TAG = b"\0" + b"t" * 11, b"\1" + b"u" * 11
LONG_S = 600


@pytest.fixture(params=["redis", "memory", "served"])
def index(request, redis_server):
    name = uuid.uuid4().hex
    if request.param == "memory":
        yield MemoryIndex(time.monotonic)
        return
    server = serve(name, Index, MemoryIndex(time.monotonic))
    opened = open_index(
        redis_server.url if request.param == "redis" else f"memory://{name}", name, 10
    )
    yield opened.index
    opened.close()
    server.close()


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


def block(number):
    return hashlib.sha256(str(number).encode()).digest()


def publish(index, record, number, added=(), removed=(), tag=TAG, tier=TierKind.CPU_POOL):
    added, removed = ([tag + block(each) for each in blocks] for blocks in (added, removed))
    return index.publish(
        record.name,
        record.incarnation,
        Batch(number=number, tier=tier, added=added, removed=removed),
    )


def entries(index, *blocks):
    return [set(each) for each in index.probe([block(each) for each in blocks]).entries]


def entry(record, tag=TAG, tier=TierKind.CPU_POOL):
    return Entry(record.incarnation, tag, tier)


def sweep(index):
    while index.sweep():
        pass


def test_an_empty_index(index):
    assert (index.registry().shards, entries(index, 1), entries(index)) == ([], [set()], [])
    assert not index.sweep()


def test_entries_name_incarnation_slice_and_tier(index):
    a, b = shard(0), shard(1)
    assert [index.heartbeat(each, LONG_S) for each in (a, b)] == [0, 0]
    assert publish(index, a, 1, [1, 2])
    assert publish(index, a, 2, [2], tag=OTHER_TAG)
    assert publish(index, b, 1, [2], tier=TierKind.GPU_POOL)
    second = {entry(a), entry(a, OTHER_TAG), entry(b, tier=TierKind.GPU_POOL)}
    assert entries(index, 1, 2, 3) == [{entry(a)}, second, set()]
    assert publish(index, a, 3, removed=[1, 2, 3])
    assert entries(index, 1, 2) == [set(), second - {entry(a)}]
    assert sorted(index.registry().shards, key=lambda each: each.name) == [a, b]


def test_one_batch_may_hold_two_slices_of_a_block(index):
    a = shard()
    index.heartbeat(a, LONG_S)
    both = [TAG + block(1), OTHER_TAG + block(1)]
    index.publish(
        a.name, a.incarnation, Batch(number=1, tier=TierKind.CPU_POOL, added=both, removed=[])
    )
    assert entries(index, 1) == [{entry(a), entry(a, OTHER_TAG)}]


def test_batches_apply_once_and_in_order(index):
    a = shard()
    assert not publish(index, a, 1, [1])
    index.heartbeat(a, LONG_S)
    assert not publish(index, a, 2, [2])
    assert publish(index, a, 1, [1])
    assert publish(index, a, 1, [1])
    assert publish(index, a, 2, [1])
    assert index.probe([block(1), block(2)]).entries == [(entry(a),), ()]
    assert publish(index, a, 3, removed=[1])
    assert not publish(index, a, 2, [1])
    assert (entries(index, 1), index.heartbeat(a, LONG_S)) == ([set()], 3)


def test_a_restarted_shard_voids_its_predecessor_and_its_late_writes(index):
    old, new = shard(started_at=1), shard(started_at=2)
    index.heartbeat(old, LONG_S)
    publish(index, old, 1, [1])
    assert index.heartbeat(new, LONG_S) == 0
    sweep(index)
    assert not publish(index, old, 2, [2])
    assert index.heartbeat(old, LONG_S) is None
    index.withdraw(old.name, old.incarnation)
    assert (index.registry().shards, entries(index, 1, 2)) == ([new], [set(), set()])


def test_a_lapsed_shard_leaves_the_registry_and_is_swept_alone(index):
    dead, live = shard(0), shard(1)
    for each in (dead, live):
        index.heartbeat(each, LONG_S)
    for number in range(6):
        publish(index, dead, number + 1, range(1000 * number, 1000 * number + 1000))
    publish(index, live, 1, [7])
    index.heartbeat(dead, 0.01)
    eventually(lambda: index.registry().shards == [live])
    sweep(index)
    assert entries(index, *range(6000)) == [{entry(live)} if n == 7 else set() for n in range(6000)]


def test_a_withdrawn_shard_starts_a_new_term_once_swept(index):
    a = shard()
    index.heartbeat(a, LONG_S)
    publish(index, a, 1, [1])
    index.withdraw(a.name, a.incarnation)
    assert (index.registry().shards, index.heartbeat(a, LONG_S)) == ([], None)
    sweep(index)
    assert (index.heartbeat(a, LONG_S), entries(index, 1)) == (0, [set()])


def test_the_epoch_changes_with_the_registry_but_not_with_stats(index):
    a = shard()
    stats = ShardStats(pool_bytes=1, used_bytes=0, pages=0, leases=0, nccl_links=0, counters={})
    epochs = [index.probe([]).epoch]
    for record in (a, dataclasses.replace(a, stats=stats), dataclasses.replace(a, pid=2)):
        index.heartbeat(record, LONG_S)
        epochs.append(index.probe([]).epoch)
    index.withdraw(a.name, a.incarnation)
    epochs.append(index.registry().epoch)
    assert [epochs.index(each) for each in epochs] == [0, 1, 1, 3, 4]
