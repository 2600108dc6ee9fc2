"""The disk tier in `status`, `doctor`, `explain` and `drain`."""

import errno
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from kvcluster.config.files import load_config
from kvcluster.deploy import checkup
from kvcluster.deploy.checkup import Machine, disk_findings, examine
from kvcluster.disk.format import HEADER_BYTES
from kvcluster.disk.slab import Slab
from kvcluster.shard.disk import writer
from tests.builders import BLOCK, TINY_PAGE_BYTES, eventually, fresh_request, saved_prompt
from tests.cli.test_explain import address, explain, gist  # noqa: F401
from tests.shard.disk.conftest import start  # noqa: F401
from tests.shard.disk.prompts import BLOCKS, TOKENS, disk_of, folder_of, hits, only_on_disk, written
from tests.shard.disk.test_faults import failing, scribble

# ruff: noqa: F811


@pytest.fixture
def waiting(start):
    """A deployment of whose two disks only one has returned, and a request that is on it."""
    with start(2) as first:
        [(request, _)] = written(first, first.attach("a", node=1))
    cluster = start([1])
    cluster.attach("a", node=1)
    return cluster, request


@pytest.fixture
def status(command):
    return lambda cluster, *flags: (
        command("status", cluster.name, *address(cluster)[2:], *flags).out
    )


def findings(cluster, node=0):
    return list(disk_findings(cluster.shards[node].describe()))


def checked_path(config, **machine):
    machine = Machine(name="node0", node_id=None, on_gpus=False, num_gpus=0, **machine)
    return next(each for each in examine(config, machine) if each.check == "disk")


@pytest.fixture
def check(redis_server):
    def check(path, size="8MiB", shards=1):
        pool, placement = {"disk_path": path, "disk_size": size}, {"shards_per_node": shards}
        settings = {"redis_url": redis_server.url, "pool": pool, "placement": placement}
        return checked_path(load_config(settings))

    return check


def test_status_shows_each_disk_and_each_models_bytes_on_it(start, status):
    cluster = start()
    written(cluster, cluster.attach("a"), 3)
    state = json.loads(status(cluster, "--json"))
    [disk], [model] = (each["disk"] for each in state["shards"]), state["models"].values()
    assert (disk["state"], disk["pages"], disk["failure"]) == ("ready", 3 * BLOCKS, None)
    assert model["disk_bytes"] == 3 * BLOCKS * TINY_PAGE_BYTES
    text = status(cluster)
    assert re.search(r"node0-cpu0 +ready +96 KiB +7 MiB +24 +0 ", text)
    assert re.search(r"disk +\w+ +█░+ +48 KiB", text)
    assert re.search(r"32 KiB +0 B +48 KiB +1 ", text)


def test_a_waiting_disk_is_shown_by_every_command(waiting, status, explain):
    cluster, request = waiting
    assert "node1-cpu0's disk: 1 of the disks that last ran with it" in status(cluster)
    [finding] = findings(cluster, 1)
    assert (finding.where, finding.status) == ("node1-cpu0", "warn")
    assert "timeouts.disk_wait_s" in finding.fix
    answer = explain(cluster, request)
    assert gist(answer) == (0, 0, "disk_unavailable")
    assert "node1-cpu0's is waiting (1 of the disks" in answer["detail"]
    cluster.start(0)
    eventually(lambda: disk_of(cluster, 1).state == "ready")
    cluster.settle()
    assert gist(explain(cluster, request)) == (TOKENS, None, "complete")
    assert explain(cluster, fresh_request(2 * BLOCK))["reason"] == "unknown"


def test_a_deleted_slab_fails_doctor_and_is_no_invalidation(start, explain):
    cluster = start()
    [(request, _)] = only_on_disk(cluster, cluster.attach("a"))
    assert [each.status for each in findings(cluster)] == ["ok"]
    shutil.rmtree(folder_of(cluster))
    eventually(lambda: explain(cluster, request)["reason"] == "disk_unavailable")
    [finding] = findings(cluster)
    assert (finding.status, "slab was deleted" in finding.detail) == ("fail", True)


def test_explain_counts_the_tokens_that_are_only_on_disk(start, explain):
    cluster = start()
    [(cold, _)] = only_on_disk(cluster, worker := cluster.attach("a"))
    [(warm, _)] = written(cluster, worker)
    assert explain(cluster, cold)["detail"].endswith(
        f"; {TOKENS} of the cached tokens would be read from disk"
    )
    assert "disk" not in explain(cluster, warm)["detail"]
    cluster.invalidate(salt=cold.salt)
    assert gist(explain(cluster, cold)) == (0, 0, "invalidated")


def test_explain_tells_an_eviction_from_disk(start, explain):
    cluster = start(disk={"disk_size": "2MiB"})
    (request, _), *_ = written(cluster, cluster.attach("a"), 34)
    answer = explain(cluster, request)
    assert gist(answer) == (0, 0, "evicted")
    assert answer["detail"].startswith("node0-cpu0 evicted it from its disk")


def test_a_damaged_page_is_explained_and_warned_of(start, explain):
    cluster = start()
    prompts = only_on_disk(cluster, worker := cluster.attach("a"))
    scribble(folder_of(cluster) / "slab", HEADER_BYTES)
    assert hits(worker, prompts) == [0]
    cluster.settle()
    answer = explain(cluster, prompts[0][0])
    assert gist(answer) == (0, 0, "damaged")
    assert answer["detail"].startswith("node0-cpu0 found it damaged on its disk")
    [finding] = findings(cluster)
    assert (finding.status, finding.detail) == (
        "warn",
        "in the last minute: a page failed its checksum; "
        f"since it started: {BLOCKS} damaged_disk_pages, 1 failed_disk_reads",
    )


def test_pages_that_were_never_written_are_explained_and_warned_of(start, explain, monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_S", 0.01)
    cluster = start()
    worker = cluster.attach("a")
    with monkeypatch.context() as patched:
        patched.setattr(Slab, "write", failing(errno.EROFS))
        request, _ = saved_prompt(worker, BLOCKS)
        eventually(lambda: disk_of(cluster).failure)
        saved_prompt(worker, 2 * BLOCKS)
    cluster.settle()
    errors, unwritten = findings(cluster)
    assert (errors.status, "Read-only file system" in errors.detail) == ("warn", True)
    assert unwritten.detail.startswith(f"since it started, {BLOCKS} pages left memory")
    detail = explain(cluster, request)["detail"]
    assert re.fullmatch("node0-cpu0 evicted it from memory .+, and its disk has no copy", detail)


def test_a_drain_says_that_the_disk_keeps_its_pages(start, command):
    cluster = start()
    saved_prompt(cluster.attach("a"), BLOCKS)
    assert command("drain", "--node", 0, *address(cluster)).out == (
        "Drained node0-cpu0: 0 B went to peers, and 16 KiB is on no peer. "
        "Pages on disk stay there, and serve again when their shard returns.\n"
    )
    assert disk_of(cluster).pages == BLOCKS


def test_doctor_checks_the_path_and_changes_nothing(check, tmp_path):
    (tmp_path / "file").touch()
    missing, file = check(tmp_path / "mount/kv"), check(tmp_path / "file")
    assert (missing.status, missing.detail) == ("fail", f"there is no folder {tmp_path}/mount")
    assert (file.status, file.detail) == ("fail", f"{tmp_path}/file is not a writable folder")
    assert "the slabs need 24 MiB more" in check(tmp_path / "kv", shards=3).detail
    too_large = check(tmp_path / "kv", shutil.disk_usage(tmp_path).total // 2 + 1, shards=2)
    assert (too_large.status, "pool.disk_size" in too_large.fix) == ("fail", True)
    assert [each.name for each in tmp_path.iterdir()] == ["file"]


def test_a_slab_that_is_there_needs_no_more_room(start):
    with start([1]) as cluster:
        config = cluster.config
    assert "slabs need" not in checked_path(config, local_number=1).detail
    assert "the slabs need 8 MiB more" in checked_path(config, local_number=0).detail


def test_doctor_warns_of_a_filesystem_in_memory(check):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        finding = check(Path(folder, "kv"), "2MiB")
    assert (finding.status, "it is on tmpfs" in finding.detail) == ("warn", True)


@pytest.mark.parametrize(("kind", "verdict"), [("overlay", "warn"), ("xfs", "ok")])
def test_doctor_warns_of_a_containers_own_filesystem(check, tmp_path, monkeypatch, kind, verdict):
    device = tmp_path.stat().st_dev
    line = f"36 35 {os.major(device)}:{os.minor(device)} / / rw shared:1 - {kind} source rw\n"
    (tmp_path / "mounts").write_text(line)
    monkeypatch.setattr(checkup, "_MOUNTS", tmp_path / "mounts")
    assert check(tmp_path / "kv").status == verdict
