"""The disk tier under real processes. Starts are slow, so each test chains several events."""

import contextlib
import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest

import kvcluster
from benchmarks.soak_faults import shard_records, wait_until
from kvcluster.deploy.local import LocalCluster, find_redis_server
from kvcluster.errors import DiskError, PoolError
from tests.builders import TINY_CONFIG, eventually
from tests.deploy.commands import KVCLUSTER, error_of, run
from tests.deploy.disks import (
    BLOCKS,
    CRAWL,
    POOL_PAGES,
    TOKENS,
    Deployment,
    assert_served,
    await_ready,
    config_in,
    disk_of,
    hits,
    only_on,
    saved,
    shards,
    written,
)
from tests.deploy.test_local import keepers_of
from tests.deploy.test_on_ray import assert_gone
from tests.faults import traps

pytestmark = pytest.mark.slow


@pytest.fixture
def deployment(ray_cluster, redis_server, tmp_path):
    deployment = Deployment(ray_cluster, redis_server.url, tmp_path, traps.DEPLOYMENT)
    yield deployment
    deployment.down()


def kill_all(ray_cluster, *names):
    """Kills those of a local cluster's processes whose programs have these names."""
    (keeper,) = (
        each for each in keepers_of(os.getpid()) if Path(each.cwd()) == ray_cluster.scratch
    )
    victims = []
    for process in keeper.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            victims += [process] * (process.name() in names)
    assert len(victims) == len(names)
    for process in victims:
        process.kill()


def test_ten_times_the_memory_outlives_the_loss_of_everything_but_the_disks(tmp_path):
    with contextlib.closing(LocalCluster(2, None, None, dashboard=False)) as ray_cluster:
        deployment = Deployment(ray_cluster, ray_cluster.started.redis_url, tmp_path, "lasting")
        deployment.up()
        with deployment.connect() as cluster:
            first, second = written(cluster, (0, 1), 10 * POOL_PAGES // BLOCKS + 2)
            assert_served(cluster, first + second)
            invalidated, prompts = second[:1], first + second[1:]

            # Node 1 is down while one of its prompts is invalidated. Then the head and Redis go.
            raylet = psutil.Process(shards(cluster)[1]["pid"]).parent()
            assert raylet.name() == "raylet"
            for process in (raylet, *raylet.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            # The supervisor may have been on that node, and the call fails until it is back.
            salt = invalidated[0][0].salt
            assert wait_until(lambda: cluster.invalidate(salt=salt) >= 0, 120)
        kill_all(ray_cluster, "gcs_server", Path(find_redis_server()).name)

    config = config_in(tmp_path, CRAWL, name="lasting")
    for life in range(2):
        with kvcluster.local(nodes=2, config=config) as cluster:
            assert hits(cluster, 1, invalidated) == hits(cluster, 0, invalidated) == [0]
            assert_served(cluster, prompts)
            if life == 0:  # only closing the cluster can write these
                prompts += saved(cluster, 0, 2) + saved(cluster, 1, 2)
                eventually(lambda: all(disk_of(cluster, n)["queued_pages"] for n in (0, 1)))


def test_pages_outlive_a_kill_in_mid_write_a_roll_out_and_down(deployment, ray_cluster):
    deployment.up()
    with deployment.connect() as cluster:
        first, second = written(cluster, (0, 1), 8)
        prompts, killed = first + second, shard_records(cluster)[0]
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, traps.join, (ray_cluster.ray_variables,)) as driver:
            trap = "disk.slab.Slab.write", traps.write_half_and_die, None, 0
            driver.submit(traps.set_trap, killed.placement.actor_name, *trap).result()
        torn = saved(cluster, 0)
        eventually(lambda: shards(cluster).get(0, {}).get("pid") not in (None, killed.pid))
        await_ready(cluster, 0)
        assert_served(cluster, prompts)
        assert hits(cluster, 0, torn) == hits(cluster, 1, torn) == [0]

        before = {shard["pid"] for shard in shards(cluster).values()}
        deployment.up("--roll", pool=CRAWL)
        assert not before & {shard["pid"] for shard in shards(cluster).values()}
        await_ready(cluster, 0, 1)
        assert_served(cluster, prompts)

        prompts += saved(cluster, 0, 2) + saved(cluster, 1, 2)
        eventually(lambda: all(disk_of(cluster, node)["queued_pages"] for node in (0, 1)))
    deployment.down()
    deployment.up()
    with deployment.connect() as cluster:
        assert_served(cluster, prompts)


def test_a_disk_that_returns_alone_waits_for_the_one_that_knows_of_an_invalidation(deployment):
    deployment.up()
    with deployment.connect() as cluster:
        _, (invalidated, kept) = written(cluster, (0, 1), 2)
    deployment.down()
    deployment.up(placement=only_on(0))
    with deployment.connect() as cluster:
        cluster.invalidate(salt=invalidated[0].salt)
    deployment.down()

    done = deployment.up(runner=run, placement=only_on(1))
    assert done.returncode == 0
    assert "node1-cpu0 serves without its disk: 1 of the disks that last ran" in done.stderr
    with deployment.connect() as cluster:
        assert hits(cluster, 1, [invalidated, kept]) == [0, 0]
        deployment.up("--roll")
        await_ready(cluster, 0, 1)
        assert hits(cluster, 0, [invalidated, kept]) == [0, TOKENS]
        assert hits(cluster, 1, [invalidated, kept]) == [0, TOKENS]


def test_a_folder_refuses_a_namesake_and_keeps_another_deployment_apart(
    deployment, ray_cluster, redis_server, tmp_path
):
    deployment.up()
    with deployment.connect() as cluster:
        (prompts,) = written(cluster, [0], 8)
        keepers = keepers_of(os.getpid())
        with pytest.raises(DiskError, match=r"^node0-cpu0: .* another shard is using it; .*$"):
            kvcluster.local(config=config_in(tmp_path, {"disk_size": "2MiB"}, name=deployment.name))
        assert keepers_of(os.getpid()) == keepers

        neighbour = Deployment(ray_cluster, redis_server.url, tmp_path, "neighbour")
        try:
            neighbour.up(placement=only_on(0))
            with neighbour.connect() as other:
                assert hits(other, 0, prompts) == [0] * len(prompts)
                (theirs,) = written(other, [0], 8)
                other.invalidate(salt=prompts[0][0].salt)
                assert_served(other, theirs, [0])
        finally:
            neighbour.down()
        assert hits(cluster, 0, theirs) == [0] * len(theirs)
        assert_served(cluster, prompts)


def test_a_broken_disk_stops_no_restart_no_roll_out_and_no_other_disk(deployment, tmp_path):
    deployment.up()
    with deployment.connect() as cluster:
        prompts, _ = written(cluster, (0, 1), 8)
        broken, pid = deployment.shard_folder(1), shards(cluster)[1]["pid"]
        shutil.rmtree(broken)
        broken.touch()  # no shard can open this folder again
        eventually(lambda: disk_of(cluster, 1)["state"] == "failed")
        assert_served(cluster, prompts + saved(cluster, 1))
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: "cannot use" in (disk_of(cluster, 1).get("failure") or ""))
        assert_served(cluster, prompts + saved(cluster, 1))

    deployment.down()
    warning = f"kvcluster: node1-cpu0 serves without its disk: pool.disk_path: cannot use {broken}"
    done = deployment.up(runner=run)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith(warning)
    with deployment.connect() as cluster:
        assert_served(cluster, prompts)  # so node 0 did not wait for the slab that was lost

        untouched = shards(cluster)[1]["pid"]
        done = deployment.up(
            "--roll", runner=run, pool={"disk_path": str(tmp_path / "no" / "such")}
        )
        assert done.returncode == 1
        assert "stopped at node0-cpu0" in done.stderr
        assert f"there is no folder {tmp_path / 'no'}" in done.stderr
        assert shards(cluster)[1]["pid"] == untouched

        done = deployment.up("--roll", runner=run, pool=CRAWL)
        assert done.returncode == 0, done.stderr
        assert warning in done.stderr
        assert shards(cluster)[1]["pid"] != untouched
        assert_served(cluster, prompts)

        broken.unlink()
        await_ready(cluster, 1)
        assert disk_of(cluster, 1)["failure"] is None


def test_a_wrong_path_or_size_is_one_line_and_leaves_nothing(
    deployment, ray_cluster, redis_server, tmp_path, caplog
):
    absent = {"disk_path": str(tmp_path / "no" / "such")}
    assert f"no folder {tmp_path / 'no'}; mount" in deployment.up(runner=error_of, pool=absent)
    huge = {"disk_size": 2 * shutil.disk_usage(tmp_path).total}
    assert "and pool.disk_size is" in deployment.up(runner=error_of, pool=huge)
    assert_gone(deployment.name, ray_cluster, redis_server)
    assert sum(each.stat().st_size for each in tmp_path.rglob("slab")) == 0

    keepers = keepers_of(os.getpid())
    with pytest.raises(DiskError, match=r"^node0-cpu0: pool.disk_path: .* mount or create it$"):
        kvcluster.local(config=config_in(tmp_path, absent))
    assert keepers_of(os.getpid()) == keepers
    large_pages = TINY_CONFIG | {"num_hidden_layers": 2048}
    with pytest.raises(PoolError, match=r"^pool.disk_size: 2 ?MiB has no room for a page"):
        kvcluster.local(
            large_pages, config=config_in(tmp_path, {"size": "8MiB", "disk_size": "2MiB"})
        )
    assert "weights are unidentified, so no later cluster" in caplog.text
    relative = config_in(tmp_path, {"disk_path": "slabs"})
    assert "not an absolute path" in error_of(*KVCLUSTER, "up", relative, "--local", 1)
