import time

from kvcluster.store.invalidation import Fences, Selector
from kvcluster.store.records import Origin
from tests.builders import Clock, fresh_request, random_kv
from tests.in_process import InProcessCluster

OLD, ORIGIN = Selector(weights="old"), Origin(b"", "old")


def test_a_late_first_round_does_not_put_a_lifted_fence_back():
    clock = Clock()
    fences = Fences(clock)
    fences.set(OLD, b"first", 125)
    assert not fences.admit(ORIGIN, began_at=3)
    clock.now = 1
    fences.set(OLD, b"first", 0)
    clock.now = 2
    fences.set(OLD, b"first", 125)
    assert fences.admit(ORIGIN, began_at=3)
    assert not fences.admit(ORIGIN, began_at=0.5)
    fences.set(OLD, b"second", 125)
    assert not fences.admit(ORIGIN, began_at=3)


def test_a_shard_that_starts_during_an_invalidation_is_fenced(redis_server):
    with InProcessCluster(redis_server.url, nodes=1) as cluster:
        a, request = cluster.attach("a", node=0), fresh_request(33)
        a.save(request, random_kv(a, 32))
        fences = Fences(time.monotonic)
        fences.set(Selector(weights="v1"), b"token", 60)
        cluster.start(1, fences)
        b = cluster.attach("b", node=1)
        assert b.load(request, b.empty_kv(32)) == 0
        fences.set(Selector(weights="v1"), b"token", 0)
        assert b.load(request, b.empty_kv(32)) == 32
