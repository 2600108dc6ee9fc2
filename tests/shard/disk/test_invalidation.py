"""An invalidated page never comes back from a disk."""

import errno
import shutil
import threading

from kvcluster.disk.slab import Slab
from kvcluster.store.disk import ledger
from tests.builders import checked_load, eventually, random_kv, saved_prompt
from tests.shard.disk.prompts import (
    BLOCKS,
    TOKENS,
    disk_of,
    folder_of,
    hits,
    only_on_disk,
    restarted_and_waiting,
    written,
)
from tests.shard.disk.test_faults import failing


def on_node_one(start):
    """Two prompts, on the second of two disks, of a deployment that has stopped."""
    with start(2) as cluster:
        return written(cluster, cluster.attach("a", node=1), 2)


def test_it_counts_each_page_once_and_outlasts_a_restart(start):
    with start() as first:
        prompts = only_on_disk(first, worker := first.attach("a"), 2) + written(first, worker)
        counts = [first.invalidate(salt=prompts[at][0].salt) for at in (0, 2)]
        assert (counts, first.recorded) == ([BLOCKS, BLOCKS], [True])
        assert [first.lookup(request).tokens for request, _ in prompts] == [0, TOKENS, 0]
        assert hits(worker, prompts) == [0, TOKENS, 0]
    assert hits(start().attach("a"), prompts) == [0, TOKENS, 0]


def test_what_is_saved_afterwards_under_the_same_keys_is_kept(start):
    with start() as first:
        [(request, _)] = written(first, worker := first.attach("a"))
        first.invalidate(weights="v1")
        worker.save(request, kv := random_kv(worker, TOKENS, seed=99))
        first.settle()
    for _ in range(2):
        with start() as later:
            assert checked_load(later.attach("a"), request, kv) == TOKENS


def test_it_voids_a_write_and_a_load_that_are_under_way(start, monkeypatch):
    began, resumed = threading.Event(), threading.Event()

    def hang(*arguments, write=Slab.write):
        began.set()
        resumed.wait()
        write(*arguments)

    with start() as first:
        prompts = only_on_disk(first, worker := first.attach("a"))
        monkeypatch.setattr(Slab, "write", hang)
        prompts.append(saved_prompt(worker, BLOCKS))
        assert began.wait(60)
        with worker.hold(prompts[0][0]) as hit:
            first.invalidate(weights="v1")
            assert (hit.tokens, hit.read(hit.empty_kv())) == (TOKENS, 0)
        resumed.set()
        first.settle()
        assert (hits(worker, prompts), disk_of(first).used_bytes) == ([0, 0], 0)
    assert hits(start().attach("a"), prompts) == [0, 0]


def test_it_reaches_a_disk_that_returns_to_the_running_deployment(start):
    cluster = start(2)
    with cluster.attach("a", node=1) as worker:
        prompts = written(cluster, worker, 2)
    cluster.stop(1)
    cluster.invalidate(salt=prompts[0][0].salt)
    cluster.start(1)
    cluster.settle()
    assert hits(cluster.attach("b", node=0), prompts) == [0, TOKENS]


def test_a_disk_that_returns_alone_serves_nothing_until_the_others_do(start):
    prompts = on_node_one(start)
    with start([0]) as without:
        without.invalidate(salt=prompts[0][0].salt)
    cluster = start([1])
    worker = cluster.attach("a", node=1)
    assert (disk_of(cluster, 1).state, hits(worker, prompts)) == ("waiting", [0, 0])
    assert "have not returned" in disk_of(cluster, 1).failure
    assert hits(worker, [saved_prompt(worker, BLOCKS)]) == [TOKENS]
    cluster.start(0)
    eventually(lambda: disk_of(cluster, 1).state == "ready")
    assert hits(worker, prompts) == [0, TOKENS]


def test_a_disk_that_has_waited_in_vain_starts_empty_for_good(start):
    prompts = on_node_one(start)
    with start([1], timeouts={"disk_wait_s": 0.1}) as alone:
        eventually(lambda: disk_of(alone, 1).state == "ready")
        prompts += written(alone, alone.attach("a", node=1))
    assert hits(start([1]).attach("a", node=1), prompts) == [0, 0, TOKENS]


def test_a_disk_that_left_in_order_is_not_waited_for(start):
    with start(2) as first:
        prompts = written(first, first.attach("a", node=0))
        first.stop(1)
        volume = first.shards[0].disk.keeper.volume
        eventually(lambda: volume._durable.roll.members == {volume.id})
    assert hits(start([0]).attach("a"), prompts) == [TOKENS]


def test_a_disk_that_missed_more_than_the_ledger_keeps_starts_empty(start, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_ENTRIES", 2)
    prompts = on_node_one(start)
    with start([0]) as without:
        for salt in (prompts[0][0].salt, "second", "third"):
            without.invalidate(salt=salt)
    assert hits(start(2).attach("a", node=1), prompts) == [0, 0]


def test_a_disk_that_could_not_record_it_says_so_and_hears_of_it_later(start, monkeypatch):
    with start(2) as first:
        prompts = written(first, first.attach("a", node=1), 2)
        keeper = first.shards[1].disk.keeper
        monkeypatch.setattr(keeper.volume.slab, "write_header", failing(errno.EROFS))
        monkeypatch.setattr(keeper, "record", lambda news, _, real=keeper.record: real(news, 0.1))
        first.invalidate(salt=prompts[0][0].salt)
        assert first.recorded == [True, False]
    assert hits(start(2).attach("a", node=1), prompts) == [0, TOKENS]


def test_a_folder_restored_from_a_backup_hears_of_it_from_the_others(start, tmp_path_factory):
    prompts, backup = on_node_one(start), tmp_path_factory.mktemp("backup")
    with start(2) as cluster:
        shutil.copytree(folder := folder_of(cluster, 1), backup, dirs_exist_ok=True)
        cluster.invalidate(salt=prompts[0][0].salt)
    shutil.copytree(backup, folder, dirs_exist_ok=True)
    assert hits(start(2).attach("a", node=1), prompts) == [0, TOKENS]


def test_it_voids_what_a_slab_writes_before_the_call_reaches_its_shard(start, monkeypatch):
    with start() as first:
        shard = restarted_and_waiting(first, monkeypatch)
        prompts = [saved_prompt(first.attach("a"), BLOCKS)]

        def arrive_late(*arguments):
            monkeypatch.undo()
            first.settle()
            assert disk_of(first).pages == BLOCKS
            return shard.invalidate(*arguments)

        monkeypatch.setattr(shard, "invalidate", arrive_late)
        first.invalidate(weights="v1")
    assert hits(start().attach("a"), prompts) == [0]


def test_a_new_slab_that_could_not_keep_its_roll_does_not_return_alone_with_pages(
    start, monkeypatch
):
    def write_only_the_first(slab, header, write=Slab.write_header):
        (failing(errno.EIO) if header.generation > 1 else write)(slab, header)

    with start([0]) as first:
        monkeypatch.setattr(Slab, "write_header", write_only_the_first)
        first.start(1)
        with first.attach("a", node=1) as worker:
            prompts = written(first, worker)
        first.stop(1)
        monkeypatch.undo()
        first.invalidate(weights="v1")
    assert hits(start([1]).attach("a", node=1), prompts) == [0]
