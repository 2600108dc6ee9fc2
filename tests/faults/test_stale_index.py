"""The index mends by itself, with real shard actors."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.filled_index import hashes_of, keys_of
from benchmarks.soak_faults import shard_records
from kvcluster.index.entries import writer_of
from kvcluster.index.interface import TierKind
from kvcluster.index.opening import open_index
from kvcluster.index.run_table import RunTable
from tests.builders import eventually
from tests.faults.farm import PASSWORD, Saved, kill, stopped

pytestmark = pytest.mark.slow


def test_a_late_publish_from_before_a_restart_is_ignored(farm, stack):
    cluster, saved = farm.cluster, Saved.at(farm.a)
    index = stack.enter_context(contextlib.closing(open_index(cluster.redis_url, cluster.name, 10)))
    (old,) = (each for each in shard_records(cluster) if each.name == farm.a.shard)
    table = RunTable()
    table.note(TierKind.CPU_POOL, keys_of(old, hashes_of(old, saved.request)), is_stored=True)
    writes = table.take(writer_of(old), 9)
    assert index.blocks.read([writes[0].key], {}).values == [{writes[0].field: writes[0].value}]
    kill(farm.process(farm.a))
    eventually(lambda: Saved.at(farm.a).hits(farm.b))
    assert not index.membership.heartbeat(old, 60)
    assert not index.membership.join(old, 60)
    index.blocks.write(writer_of(old), writes)
    assert (cluster.lookup(saved.request).tokens, saved.load(farm.b)) == (0, 0)


@contextlib.contextmanager
def restarted(farm):
    farm.redis.stop()
    try:
        yield
    finally:
        farm.redis.start()


@contextlib.contextmanager
def flushed(farm):
    farm.admin.flushall()
    yield


@contextlib.contextmanager
def full(farm):
    farm.admin.config_set("maxmemory", 1)
    try:
        yield
    finally:
        farm.admin.config_set("maxmemory", 0)


def unreachable(farm):
    return stopped(psutil.Process(farm.redis.process.pid))


@pytest.mark.parametrize("outage", [restarted, flushed, full, unreachable])
def test_local_hits_go_on_under_load_and_the_index_refills(farm, outage):
    done, rounds = threading.Event(), []

    def keep_busy(owner, puller):
        while not done.wait(0.01):
            saved = Saved.at(owner, 1)
            assert saved.hits(owner)
            rounds.append(saved.load(puller))

    before = Saved.at(farm.a)
    with ThreadPoolExecutor(2) as threads:
        busy = [threads.submit(keep_busy, *pair) for pair in ((farm.b, farm.c), (farm.c, farm.b))]
        try:
            with outage(farm):
                during, enough = Saved.at(farm.a), len(rounds) + 50
                eventually(lambda: len(rounds) > enough or any(each.done() for each in busy))
                assert before.hits(farm.a)
                assert during.hits(farm.a)
            for saved in (before, during):
                eventually(lambda: farm.cluster.lookup(saved.request).tokens == 64)  # noqa: B023
        finally:
            done.set()
    assert [each.result() for each in busy] == [None, None]
    if outage is restarted:
        logs = farm.logs()
        assert b"cannot publish" in logs
        assert PASSWORD.encode() not in logs
