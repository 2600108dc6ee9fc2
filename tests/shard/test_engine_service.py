import subprocess
import sys

import pytest

from kvcluster.client import session as session_module
from kvcluster.copy import engine_copy
from kvcluster.errors import UnavailableError
from tests.builders import TINY_PAGE_BYTES, eventually, fresh_request, kv_bytes, random_kv
from tests.in_process import InProcessCluster


@pytest.fixture
def shards(redis_server):
    timeouts = {"lease_s": 0.6, "pull_s": 0.5}
    with InProcessCluster(redis_server.url, 1, 6 * TINY_PAGE_BYTES, timeouts=timeouts) as running:
        yield running


def after_each_copy(monkeypatch, action):
    copy = engine_copy.copy_pages
    monkeypatch.setattr(engine_copy, "copy_pages", lambda *a, **k: (copy(*a, **k), action()))


def test_a_write_that_fails_is_a_miss_and_its_slots_come_back(shards, monkeypatch):
    a, request = shards.attach("a"), fresh_request(65)
    with monkeypatch.context() as patch:
        after_each_copy(patch, lambda: 1 / 0)
        assert a.save(request, random_kv(a, 64)) == 0
    assert (a.stats()["failed_saves.copy"], a.load(request, a.empty_kv(64))) == (1, 0)
    eventually(lambda: not shards.leases(0))
    assert a.save(request, random_kv(a, 64)) == 64


def test_a_reader_that_stalls_while_its_slots_are_refilled_fails(shards):
    a, request = shards.attach("a"), fresh_request(65)
    a.save(request, random_kv(a, 64))
    with a.hold(request) as hit:
        assert hit.tokens == 64
        eventually(lambda: a.save(fresh_request(64), random_kv(a, 64, seed=1)) == 64)
        assert hit.read(a.empty_kv(64)) == 0
    assert a.stats()["failed_loads.lease"] == 1


def test_a_restart_between_reserve_and_commit_stores_nothing(shards, monkeypatch):
    a, request = shards.attach("a"), fresh_request(65)
    kv = random_kv(a, 64)
    with monkeypatch.context() as patch:
        after_each_copy(patch, lambda: (shards.stop(0), shards.start(0)))
        assert a.save(request, kv) == 0
    assert shards.shards[0].describe().stats.used_bytes == 0
    eventually(lambda: a.save(request, kv) == 64)
    loaded = a.empty_kv(64)
    assert a.load(request, loaded) == 64
    assert kv_bytes(loaded, 64) == kv_bytes(kv, 64)


def test_a_read_from_a_dead_shards_mapping_is_not_trusted(shards):
    a, request = shards.attach("a"), fresh_request(65)
    a.save(request, random_kv(a, 64))
    with a.hold(request) as hit:
        shards.stop(0)
        shards.start(0)
        assert (hit.tokens, hit.read(a.empty_kv(64))) == (64, 0)


STALLING_ENGINE = """
import sys, kvcluster
from kvcluster.copy import engine_copy
engine_copy.copy_pages = lambda *_, **__: (print("writing", flush=True), input())
a = kvcluster.connect(sys.argv[1], redis_url=sys.argv[2]).attach("doomed")
a.save(kvcluster.Request([1] * 64), a.empty_kv(64))
"""


def test_a_writer_keeps_its_slots_until_it_is_killed(shards):
    a = shards.attach("a")
    command = [sys.executable, "-c", STALLING_ENGINE, shards.name, shards.redis_url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        assert engine.stdout.readline() == b"writing\n"
        assert a.save(fresh_request(64), a.empty_kv(64)) == 0
        engine.kill()
    eventually(lambda: a.save(fresh_request(64), a.empty_kv(64)) == 64)
    assert [worker["name"] for worker in shards.status()["workers"]] == ["a"]


def test_a_mapping_from_before_a_restart_cannot_attach(shards, monkeypatch):
    connect = session_module.MediaConnection

    def connect_then_restart(*arguments):
        connection = connect(*arguments)
        shards.stop(0)
        shards.start(0)
        return connection

    monkeypatch.setattr(session_module, "MediaConnection", connect_then_restart)
    with pytest.raises(UnavailableError, match="restarted"):
        shards.attach("a")


FORKING_ENGINE = """
import os, sys, kvcluster
a = kvcluster.connect(sys.argv[1], redis_url=sys.argv[2]).attach("parent")
request, kv = kvcluster.Request([1] * 65), a.empty_kv(64)
a.save(request, kv)
if not os.fork():
    print(a.load(request, kv), flush=True)
    a.close()
    os._exit(0)
os.wait()
print(a.load(request, kv))
"""


def test_a_forked_child_misses_and_leaves_its_parent_attached(shards):
    command = [sys.executable, "-c", FORKING_ENGINE, shards.name, shards.redis_url]
    assert subprocess.check_output(command).split() == [b"0", b"64"]
