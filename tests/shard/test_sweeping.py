"""A real shard serves others while an invalidation frees its pages."""

import threading
from concurrent.futures import ThreadPoolExecutor

from kvcluster import Request
from kvcluster.store.sweeper import SLICE_PAGES
from tests.builders import BLOCK, checked_load, random_kv
from tests.in_process import InProcessCluster, room_for

BLOCKS = SLICE_PAGES // 2
TOKENS = BLOCKS * BLOCK


def test_between_slices_nothing_void_is_served_and_all_else_is(redis_server, monkeypatch):
    with InProcessCluster(redis_server.url, pool_bytes=room_for(10 * BLOCKS)) as cluster:
        near, far = (cluster.attach(f"at-{node}", node=node) for node in (0, 1))
        shard, kv = cluster.shards[0], random_kv(near, TOKENS)
        salts = ["kept", *["gone"] * 7]
        kept, *gone = (Request([n] * (TOKENS + 1), salt=salt) for n, salt in enumerate(salts))
        for request in (kept, *gone):
            assert near.save(request, kv) == TOKENS
        assert cluster.pin(gone[0], 600) == TOKENS

        paused, resumed, sync = threading.Event(), threading.Event(), shard.publisher.sync

        def pause_once(**options):
            if threading.current_thread().name.startswith("caller") and not paused.is_set():
                paused.set(), resumed.wait(120)
            sync(**options)

        monkeypatch.setattr(shard.publisher, "sync", pause_once)
        with ThreadPoolExecutor(1, "caller") as caller:
            count = caller.submit(cluster.invalidate, salt="gone")
            try:
                assert paused.wait(120)
                assert cluster.tiers(0)[0].num_pages > 4 * BLOCKS
                assert [checked_load(each, gone[-1], kv) for each in (near, far)] == [0, 0]
                assert [checked_load(each, kept, kv) for each in (near, far)] == [TOKENS] * 2
            finally:
                resumed.set()
            assert count.result() == len(gone) * BLOCKS

        stats = shard.describe().stats
        assert (stats.pages, stats.pinned_bytes) == (BLOCKS, 0)
        assert [cluster.lookup(each).tokens for each in (kept, *gone)] == [TOKENS] + [0] * 7
        assert near.save(gone[0], new := random_kv(near, TOKENS, 1)) == TOKENS
        assert checked_load(far, gone[0], new) == TOKENS
