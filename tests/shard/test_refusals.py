"""tests/metrics/test_on_ray.py has `doctor` and the alert."""

import pytest

from kvcluster import KVClusterError
from kvcluster.shard.refusals import MAX_WORKERS, RECENT_S, Refusals
from tests.builders import BLOCK, eventually
from tests.in_process import starting


def test_status_has_a_refused_worker_until_it_attaches(redis_server):
    def refused():
        return [shard["refused_workers"] for shard in cluster.status()["shards"]]

    with starting(redis_server.url) as start:
        cluster = start()
        with pytest.raises(KVClusterError, match="no room") as refusal:
            cluster.attach("a", node=0, block_size=1024 * BLOCK)
        cluster.attach("b", node=0)
        assert eventually(lambda: refused()[0]) == {"a": str(refusal.value)}
        cluster.attach("a", node=0)
        assert refused() == [{}, {}]


def test_a_refusal_lapses_unless_it_is_repeated():
    now = 0
    refusals = Refusals(lambda: now)
    refusals.add("gone", "first")
    refusals.add("retrying", "first")
    now = RECENT_S - 1
    refusals.add("retrying", "second")
    assert refusals.recent() == {"gone": "first", "retrying": "second"}
    now = RECENT_S + 1
    assert refusals.recent() == {"retrying": "second"}


def test_a_crowd_takes_little_room_and_hides_no_engine_that_retries():
    refusals = Refusals(lambda: 0)
    for number in range(1000):
        refusals.add("retrying", "why")
        refusals.add(f"{number} " * 1000, "why " * 1000)
        assert "retrying" in refusals.recent()
    assert len(refusals.recent()) == MAX_WORKERS
    assert len(str(refusals.recent())) < 8000
