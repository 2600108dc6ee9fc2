"""Roll-outs that fail, are refused, or remove shards. test_jobs.py has one that goes well."""

import json
import shutil

import pytest

import kvcluster
from tests.builders import checked_load, eventually, saved_prompt
from tests.deploy.commands import KVCLUSTER, error_of, incarnations, output_of, run, write_config

pytestmark = pytest.mark.slow

NAME = "rolling"
TIMEOUTS = {"index_s": 5, "call_s": 10, "heartbeat_s": 2}


@pytest.fixture(scope="module")
def up(ray_cluster, redis_server, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp(NAME), ray_cluster.ray_variables

    def up(runner, *flags, **changes):
        settings = {"name": NAME, "redis_url": redis_server.url, "timeouts": TIMEOUTS} | changes
        return runner(*KVCLUSTER, "up", write_config(folder, **settings), "--json", *flags, env=env)

    up(output_of, "--roll")  # with nothing running, it only deploys
    yield up
    output_of(*KVCLUSTER, "down", NAME, env=env)


@pytest.fixture
def cluster(up, redis_server):
    with kvcluster.connect(NAME, redis_url=redis_server.url) as connected:
        yield connected


def test_another_block_size_is_refused_before_anything_stops(up, cluster):
    before = incarnations(cluster.status())
    line = up(error_of, "--roll", block_size=32)
    assert "another block_size, which cannot be rolled out" in line
    assert incarnations(cluster.status()) == before


def test_a_roll_out_stops_at_the_first_shard_that_fails_and_can_be_undone(up, cluster):
    worker = cluster.attach("a", node=0)
    request, kv = saved_prompt(worker, 4)
    untouched = incarnations(cluster.status())["node1-cpu0"]
    pool = {"size": 2 * shutil.disk_usage("/dev/shm").total, "device": "cpu"}
    done = up(run, "--roll", pool=pool)
    assert done.returncode == 1
    assert "stopped at node0-cpu0" in done.stderr
    assert "does not fit in /dev/shm" in done.stderr
    assert incarnations(cluster.status()) == {"node1-cpu0": untouched}

    state = json.loads(up(output_of, "--roll"))
    assert [step["shards"] for step in state["rolled"]["shards"]] == [["node0-cpu0"]]
    assert incarnations(state)["node1-cpu0"] == untouched
    assert eventually(lambda: checked_load(worker, request, kv)) == 64


def test_a_node_that_is_no_longer_selected_hands_its_pages_on(up, cluster):
    with cluster.attach("b", node=1) as leaving:
        request, kv = saved_prompt(leaving, 4)
    placement = {"node_labels": {"kvcluster/local-node": "0"}}
    state = json.loads(up(output_of, "--roll", placement=placement))
    assert [shard["name"] for shard in state["shards"]] == ["node0-cpu0"]
    assert checked_load(cluster.attach("a", node=0), request, kv) == 64


def test_a_roll_out_says_what_a_disk_keeps_and_which_folder_it_leaves(up, cluster, tmp_path):
    def roll(**pool):
        only_node = {"node_labels": {"kvcluster/local-node": "0"}}
        pool = {"size": "4MiB", "device": "cpu"} | pool
        done = up(run, "--roll", placement=only_node, pool=pool)
        assert done.returncode == 0, done.stderr
        return done.stderr

    disk = {"disk_path": str(tmp_path), "disk_size": "8MiB"}
    assert "was lost" in roll(**disk)
    worker = cluster.attach("c", node=0)
    request, kv = saved_prompt(worker, 4)
    told = roll(**disk, disk_write_rate="1MB/s")
    assert ("8 KiB was left to its disk" in told, "Delete" in told) == (True, False)
    assert eventually(lambda: checked_load(worker, request, kv)) == 64
    told = roll()
    assert ("was lost" in told, f"Delete {tmp_path / NAME} on every node" in told) == (True, True)
