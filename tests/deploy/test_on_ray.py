"""Deployments on a Ray cluster that is already running."""

import hashlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import kvcluster
from kvcluster.errors import DeploymentError
from tests.builders import eventually, fresh_request, kv_bytes, random_kv, tiny_model
from tests.deploy.commands import KVCLUSTER, error_of, incarnations, output_of, submit, write_config

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]

SECOND_JOB = """
import hashlib, sys, torch, kvcluster
request = kvcluster.Request(list(range(100)), salt=sys.argv[1])
with kvcluster.connect("by-job") as cluster, cluster.attach("b", node=1) as worker:
    kv = worker.empty_kv(100)
    tokens = worker.load(request, kv)
    raw = b"".join(t[:tokens].view(torch.uint8).numpy().tobytes() for layer in kv for t in layer)
    print("loaded", tokens, worker.stats()["pulled_bytes.tcp"], hashlib.sha256(raw).hexdigest())
"""
SCHEDULER = """
import sys, kvcluster
with kvcluster.connect(redis_url=sys.argv[1], name="by-job") as cluster:
    found = cluster.lookup(kvcluster.Request(list(range(100)), salt=sys.argv[2]))
print(found.tokens, sorted(each.node for each in found.holders), {"ray", "torch"} & {*sys.modules})
"""
LIST_ACTORS = """
import ray
ray.init(log_to_driver=False)
print([each["namespace"] for each in ray.util.list_named_actors(all_namespaces=True)])
"""


def assert_gone(name, ray_cluster, redis_server):
    actors = output_of(sys.executable, "-c", LIST_ACTORS, env=ray_cluster.ray_variables)
    assert f"'kvcluster.{name}'" not in actors
    assert redis_server.client.keys(f"*{name}*") == []


def test_a_deployment_outlives_its_job(ray_cluster, redis_server, tmp_path):
    write_config(tmp_path, name="by-job", model="model.json", redis_url=redis_server.url)
    shutil.copytree(REPOSITORY / "ray_jobs", tmp_path / "ray_jobs")
    (tmp_path / "second_job.py").write_text(SECOND_JOB)
    (tmp_path / "actors.py").write_text("raise ImportError('the actors.py of a user')")
    assert "succeeded" in submit(ray_cluster, tmp_path, "ray_jobs/deploy.py", "config.yaml")

    with kvcluster.connect("by-job", redis_url=redis_server.url) as cluster:
        worker, request = cluster.attach("a", node=0), fresh_request(100)
        kv = random_kv(worker, 100)
        assert worker.save(request, kv) == 96
        saved = kv_bytes(kv, 96)

        log = submit(ray_cluster, tmp_path, "second_job.py", request.salt)
        assert f"loaded 96 {len(saved)} {hashlib.sha256(saved).hexdigest()}" in log
        found = output_of(sys.executable, "-c", SCHEDULER, redis_server.url, request.salt)
        assert found == "96 [0, 1] set()\n"

        # The job that made the shard has ended, and Ray must still be able to restart it.
        (killed,) = (each for each in cluster.status()["shards"] if each["name"] == worker.shard)
        os.kill(killed["pid"], signal.SIGKILL)
        eventually(
            lambda: (
                incarnations(cluster.status()).get(worker.shard)
                not in (None, killed["incarnation"])
            )
        )
        loaded = worker.empty_kv(100)
        assert eventually(lambda: worker.load(request, loaded)) == 96
        assert kv_bytes(loaded, 96) == saved
        assert worker.stats()["pulled_bytes.tcp"] == len(saved)

    stopped = output_of(*KVCLUSTER, "down", "by-job", env=ray_cluster.ray_variables)
    assert stopped == "Stopped by-job.\n"
    assert redis_server.client.keys("*by-job*") == []


def test_up_status_and_down(ray_cluster, redis_server, tmp_path):
    env = ray_cluster.ray_variables
    settings = {"name": "by-hand", "redis_url": redis_server.url}
    config = write_config(tmp_path, **settings)
    state = json.loads(output_of(*KVCLUSTER, "up", config, "--json", env=env))
    assert (state["name"], state["index"], state["workers"]) == ("by-hand", "redis", [])
    assert sorted(shard["node"] for shard in state["shards"]) == [0, 1]
    assert {shard["pool_bytes"] for shard in state["shards"]} == {4 << 20}
    assert redis_server.client.keys("*by-hand*")

    table = output_of(*KVCLUSTER, "up", config, env=env)
    assert all(name in table for name in incarnations(state))
    assert output_of(*KVCLUSTER, "status", "by-hand", "--redis-url", redis_server.url) == table
    changed = write_config(tmp_path, **settings, pool={"size": "8MiB", "device": "cpu"})
    assert "with another pool.size; run" in error_of(*KVCLUSTER, "up", changed, env=env)
    later = json.loads(output_of(*KVCLUSTER, "status", "by-hand", "--json", env=env))
    assert incarnations(later) == incarnations(state)

    for was_running in (True, False):
        answer = json.loads(output_of(*KVCLUSTER, "down", "by-hand", "--json", env=env))
        assert answer == {"name": "by-hand", "stopped": was_running}
    assert_gone("by-hand", ray_cluster, redis_server)
    with pytest.raises(DeploymentError, match="no live deployment named 'by-hand'"):
        kvcluster.connect("by-hand", redis_url=redis_server.url)


def test_the_first_engines_model_becomes_the_default(ray_cluster, redis_server, tmp_path):
    env = ray_cluster.ray_variables
    config = write_config(
        tmp_path, name="open", model=None, weights=None, redis_url=redis_server.url
    )
    assert "no model yet" in output_of(*KVCLUSTER, "up", config, env=env)
    with kvcluster.connect("open", redis_url=redis_server.url) as cluster:
        first = cluster.attach("a", node=0, model=tiny_model())
        second, request = cluster.attach("b", node=1, weights="v1"), fresh_request(40)
        cluster.attach("other", node=1, model=tiny_model(num_key_value_heads=4))
        kv, loaded = random_kv(first, 40), second.empty_kv(40)
        assert first.save(request, kv) == 32
        assert eventually(lambda: second.load(request, loaded)) == 32
        assert kv_bytes(loaded, 32) == kv_bytes(kv, 32)
    output_of(*KVCLUSTER, "down", "open", env=env)


def test_a_pool_too_large_for_shared_memory_is_undone(ray_cluster, redis_server, tmp_path):
    pool = {"size": 2 * shutil.disk_usage("/dev/shm").total, "device": "cpu"}
    config = write_config(tmp_path, name="too-large", pool=pool, redis_url=redis_server.url)
    line = error_of(*KVCLUSTER, "up", config, env=ray_cluster.ray_variables)
    assert "does not fit in /dev/shm" in line
    assert "pool.size" in line
    assert_gone("too-large", ray_cluster, redis_server)


def test_labels_that_no_node_has_are_named(ray_cluster, redis_server, tmp_path):
    placement = {"node_labels": {"pool": "absent"}}
    config = write_config(tmp_path, name="nowhere", placement=placement, redis_url=redis_server.url)
    line = error_of(*KVCLUSTER, "up", config, env=ray_cluster.ray_variables)
    assert "placement.node_labels: no Ray node has the labels {'pool': 'absent'}" in line
