"""An engine that cannot map the pool is told at attach, and its shard copies for it."""

import json
import sys
import threading
from pathlib import Path

import pytest

from kvcluster.errors import PoolError
from kvcluster.memory import mapping, relay
from tests.builders import TINY_PAGE_BYTES, full, model_with
from tests.deploy.commands import run
from tests.faults.farm import Saved
from tests.in_process import InProcessCluster, room_for

REPOSITORY = Path(__file__).parents[2]
ENGINE = """
import json, resource, sys, psutil, kvcluster, kvcluster.client.worker
from tests.builders import kv_bytes, random_kv
if sys.argv[3] == "cpu":  # no room in its address space
    room = psutil.Process().memory_info().vms + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
a = kvcluster.connect(sys.argv[1], redis_url=sys.argv[2]).attach("cramped", node=0, shard=0)
request, kv, loaded = kvcluster.Request([7] * 65), random_kv(a, 64), a.empty_kv(64)
tokens = a.save(request, kv), a.load(request, loaded)
print(json.dumps([*tokens, kv_bytes(loaded, 64) == kv_bytes(kv, 64)]))
"""


def assert_falls_back(cluster, device, cause, **variables):
    script = f"import sys; sys.path.append({str(REPOSITORY)!r})\n{ENGINE}"
    done = run(sys.executable, "-c", script, cluster.name, cluster.redis_url, device, env=variables)
    assert json.loads(done.stdout) == [64, 64, True], done.stderr
    warnings = [each for each in done.stderr.splitlines() if "through its socket" in each]
    assert 1 <= len(warnings) <= 2  # for the pool, and perhaps for the window
    assert all(cause in each for each in warnings)


@pytest.mark.slow
def test_an_engine_with_no_room_to_map_it(redis_server):
    with InProcessCluster(redis_server.url, 1, 256 << 20) as shards:
        assert_falls_back(shards, "cpu", "Cannot allocate memory")


@pytest.mark.slow
@pytest.mark.gpu
def test_an_engine_that_cannot_see_the_gpu(farm):
    if farm.device != "cuda":
        pytest.skip("needs a pool on a GPU")
    assert_falls_back(farm.cluster, "cuda", "CUDA_VISIBLE_DEVICES", CUDA_VISIBLE_DEVICES="")


def refuse(*_, **__):
    raise PoolError("cannot map the pool")


def test_it_shares_pages_with_an_engine_that_maps_them(redis_server, monkeypatch):
    with InProcessCluster(redis_server.url, 1, model=model_with(full(0, 2), full(1))) as shards:
        mapped = shards.attach("mapped")
        monkeypatch.setattr(mapping.MediaConnection, "map", refuse)
        relayed = shards.attach("relayed")
        assert Saved.at(relayed, 9).hits(mapped)
        assert Saved.at(mapped, 9).hits(relayed)
        saved = Saved(relayed)
        with relayed.save_layers(saved.request) as saving:
            for layer in (2, 0, 1):
                saving.write(layer, saved.kv[layer])
        assert saved.hits(mapped)


def test_it_saves_into_the_host_tier_and_reads_a_stream(redis_server, monkeypatch):
    sizes = {"pool_bytes": room_for(16), "host_bytes": room_for(128)}
    with InProcessCluster(redis_server.url, **sizes) as shards:
        monkeypatch.setattr(mapping.MediaConnection, "map", refuse)
        a, b = shards.attach("a", node=0), shards.attach("b", node=1)
        saved = Saved.at(a, 64)
        assert saved.hits(a)
        assert saved.hits(b)
        assert b.stats()["pulled_bytes.tcp"] == 64 * TINY_PAGE_BYTES


def test_a_write_that_timed_out_keeps_its_slots_until_it_has_landed(redis_server, monkeypatch):
    options = {"pool_bytes": 6 * TINY_PAGE_BYTES, "timeouts": {"call_s": 0.5}}
    with InProcessCluster(redis_server.url, 1, **options) as shards:
        mapped, resume, receive = shards.attach("mapped"), threading.Event(), relay.receive_into
        monkeypatch.setattr(mapping.MediaConnection, "map", refuse)
        relayed = shards.attach("relayed")
        monkeypatch.setattr(relay, "receive_into", lambda *a: (resume.wait(), receive(*a)))
        late, other = Saved(relayed), Saved(mapped)
        assert relayed.save(late.request, late.kv) == 0
        assert mapped.save(other.request, other.kv) == 0
        resume.set()
        assert Saved.at(relayed).hits(mapped)
