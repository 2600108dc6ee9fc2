"""Leases and slots come back, with real shard actors and engines."""

import subprocess
import sys

import pytest

from tests.builders import eventually, kv_bytes
from tests.faults import traps
from tests.faults.farm import POOL_PAGES, Saved, kill

pytestmark = pytest.mark.slow

BUSY_ENGINE = """
import sys, kvcluster
a = kvcluster.connect(redis_url=sys.argv[1]).attach("doomed", node=0, shard=0)
read, written = (kvcluster.Request([1] * 65, salt=salt) for salt in ("read", "written"))
kv = a.empty_kv(64)
a.save(read, kv)
with a.hold(read) as hit, a.save_layers(written) as saving:
    saving.write(0, kv[0])
    print(hit.tokens, flush=True)
    input()
"""


def test_an_engine_killed_in_a_load_and_a_save_gives_everything_back(farm):
    command = [sys.executable, "-c", BUSY_ENGINE, farm.cluster.redis_url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        assert engine.stdout.readline() == b"64\n"
        whole_pool = Saved(farm.a, POOL_PAGES)
        assert farm.a.save(whole_pool.request, whole_pool.kv) < whole_pool.tokens
        engine.kill()
    assert Saved.at(farm.a, POOL_PAGES).hits(farm.a)
    eventually(lambda: "doomed" not in [w["name"] for w in farm.cluster.status()["workers"]])


MID_SEND = {
    "cpu": ("transport.tcp.wire.Wire.send", 2),
    "cuda": ("transport.nccl.cupy_fabric._CupyCommunicator.post", 0),
}


@pytest.mark.parametrize("source", ["wakes", "dies"])
def test_nothing_is_written_after_a_load_is_given_up(farm, source, stack, tmp_path):
    farm.link(farm.a, farm.b)
    saved, flag, (target, skip) = Saved.at(farm.a, 600), tmp_path / "stalled", MID_SEND[farm.device]
    farm.trap(farm.a, target, traps.stall, flag, skip)
    stack.callback(flag.unlink, missing_ok=True)
    loaded = farm.b.empty_kv(saved.tokens)
    assert farm.b.load(saved.request, loaded) == 0
    assert flag.exists()
    recycled = Saved.at(farm.b, POOL_PAGES)  # the pull's slots among them
    if source == "dies":
        kill(farm.process(farm.a))
    flag.unlink()
    Saved.at(farm.a, POOL_PAGES)
    assert recycled.hits(farm.b)
    assert not any(kv_bytes(loaded, saved.tokens))
