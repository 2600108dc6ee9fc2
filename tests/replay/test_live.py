import json
import sys
from pathlib import Path

import pytest

from kvcluster import Request
from kvcluster.config.files import load_config
from kvcluster.deploy.entry import start_local
from kvcluster.engines.stand_in import serve
from tests.builders import TINY_PAGE_BYTES, random_kv, tiny_model
from tests.deploy.commands import output_of
from tests.in_process import InProcessCluster
from tests.replay.test_gains import conversation_path

JOB = Path(__file__).parents[2] / "ray_jobs/replay.py"


def test_the_stand_in_engine_notices_wrong_bytes(redis_server):
    with InProcessCluster(redis_server.url) as cluster:
        a, b = cluster.attach("a", node=0), cluster.attach("b", node=1)
        good, bad = Request([1] * 33), Request([2] * 33)
        assert serve(a, good, range(32)) == (0, True)
        assert serve(b, good, range(32)) == (32, True)
        a.save(bad, random_kv(a, 33))
        assert serve(b, bad, range(32)) == (32, False)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_live_replay_agrees_with_the_simulation():
    """8 shards of 400,000 tokens, at one page for each of the trace's blocks of 512."""
    path = conversation_path()
    config = {
        "pool": {"size": (400_000 // 512 + 2) * TINY_PAGE_BYTES, "device": "cpu"},
        "placement": {"shards_per_node": 4},
        # A busy test machine must not look like an outage.
        "timeouts": {"index_s": 5, "call_s": 10, "heartbeat_s": 0.25},
    }
    cluster, processes = start_local(tiny_model(), 2, load_config(config), dashboard=False)
    with cluster:
        options = ["--requests", "4800", "--speed", "10", "--shrink-to", "16", "--json"]
        out = output_of(sys.executable, JOB, path, *options, env=processes.ray_variables)
        print(out)
    report = json.loads(out.splitlines()[-1])
    assert (report["workers"], report["capacity_tokens"]) == (8, 399_872)
    assert report["hit_rate"] == pytest.approx(report["simulated_hit_rate"], abs=0.01)
    assert report["hit_rate"] < report["ceiling"] - 0.1
