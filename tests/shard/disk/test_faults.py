"""Whatever happens to a disk, a load gets right bytes or a miss, and memory serves on."""

import errno
import os
import random
import shutil
import stat
import threading
from functools import partialmethod

import pytest

from kvcluster.client.explaining import Explainer
from kvcluster.disk import format as slab_format
from kvcluster.disk.format import HEADER_BYTES, HEADER_COPY_BYTES
from kvcluster.disk.journal import Journal
from kvcluster.disk.slab import Slab
from kvcluster.shard.disk import reader, writer
from kvcluster.store.sweeper import Sweeper
from tests.builders import eventually, saved_prompt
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

PROMPT_BYTES = BLOCKS * 4096


def scribble(path, offset, length=1):
    with path.open("r+b") as file:
        old = os.pread(file.fileno(), length, offset)
        os.pwrite(file.fileno(), bytes(byte ^ 0xFF for byte in old), offset)


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def stopped(start):
    """The folder of a shard that wrote three prompts, one record each, and has stopped."""
    with start() as cluster:
        return folder_of(cluster), written(cluster, cluster.attach("a"), 3)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGE = {
    "a page": (lambda at: scribble(at / "slab", HEADER_BYTES + PROMPT_BYTES + 9), [1, 0, 1]),
    "one header": (lambda at: scribble(at / "slab", 20), [1, 1, 1]),
    "its copy": (lambda at: scribble(at / "slab", HEADER_COPY_BYTES), [1, 1, 1]),
    "both headers": (lambda at: scribble(at / "slab", 0, HEADER_BYTES), [0, 0, 0]),
    "a short slab": (lambda at: os.truncate(at / "slab", HEADER_BYTES + PROMPT_BYTES), [1, 0, 0]),
    "an empty slab": (lambda at: os.truncate(at / "slab", 0), [0, 0, 0]),
    "no slab": (lambda at: (at / "slab").unlink(), [0, 0, 0]),
    "an entry": (lambda at: scribble(at / "journal", 40), [0, 1, 1]),
    "an entry's length": (lambda at: scribble(at / "journal", 12, 4), [0, 1, 1]),
    "a short journal": (lambda at: halve(at / "journal"), [1, 0, 0]),
    "no journal": (lambda at: (at / "journal").unlink(), [0, 0, 0]),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_while_stopped_costs_just_the_pages_that_it_touches(start, stopped, kind):
    (folder, prompts), (damage, kept) = stopped, DAMAGE[kind]
    damage(folder)
    with start() as cluster:
        worker = cluster.attach("a")
        assert hits(worker, prompts) == [TOKENS * each for each in kept]
        for each in prompts:
            worker.save(*each)
            cluster.settle()
    assert hits(start().attach("a"), prompts) == [TOKENS] * 3


def test_a_damaged_page_is_counted_dropped_and_explained(start):
    cluster = start()
    [(request, _)] = prompts = only_on_disk(cluster, worker := cluster.attach("a"))
    scribble(folder_of(cluster) / "slab", HEADER_BYTES + 4096)
    assert hits(worker, prompts) == [0]
    counters = cluster.counters(0)
    assert (counters["damaged_disk_pages"], counters["failed_pulls.disk"]) == (BLOCKS, 1)
    assert "checksum" in disk_of(cluster).failure
    eventually(lambda: not cluster.lookup(request).tokens)
    explainer = Explainer(cluster._index.blocks, cluster._commander, cluster._directory.refresh())
    assert explainer.explain(request, None).reason == "damaged"


def test_another_holder_makes_up_for_a_damaged_page(start):
    with start(2) as first:
        prompts = written(first, first.attach("a", node=0))
        first.attach("b", node=1).save(*prompts[0])
        first.settle()
        scribble(folder_of(first) / "slab", HEADER_BYTES)
    second = start(2)
    assert hits(second.attach("a", node=0), prompts) == [TOKENS]
    assert second.counters(0)["damaged_disk_pages"] == BLOCKS


@pytest.mark.parametrize("seed", range(3))
def test_random_damage_to_a_running_disk_never_gives_a_wrong_byte(start, seed):
    cluster, chance = start(), random.Random(seed)
    prompts = only_on_disk(cluster, worker := cluster.attach("a"), 12)
    slab = folder_of(cluster) / "slab"
    for _ in range(8):
        scribble(slab, HEADER_BYTES + chance.randrange(12 * PROMPT_BYTES), chance.randrange(1, 99))
    os.truncate(slab, HEADER_BYTES + chance.randrange(10 * PROMPT_BYTES, 11 * PROMPT_BYTES))
    assert set(hits(worker, prompts)) == {0, TOKENS}


@pytest.mark.parametrize(
    ("names", "kept"), [(["slab"], 0), (["journal"], 0), (["slab", "journal"], TOKENS)]
)
def test_swapped_files_miss_unless_they_go_together(start, names, kept):
    with start(2) as first:
        prompts = [written(first, first.attach("ab"[n], node=n))[0] for n in range(2)]
        one, other = folder_of(first, 0), folder_of(first, 1)
    for name in names:
        (one / name).rename(one / "away")
        (other / name).rename(one / name)
        (one / "away").rename(other / name)
    assert hits(start(2).attach("a", node=0), prompts) == [kept] * 2


def test_a_write_that_was_torn_is_a_miss(start, monkeypatch):
    def write_half(slab, offset, pages, write=Slab.write):
        write(slab, offset, pages[: len(pages) // 2])

    with start() as first, monkeypatch.context() as patched:
        prompts = written(first, worker := first.attach("a"))
        patched.setattr(Slab, "write", write_half)
        prompts += written(first, worker)
    assert hits(start().attach("a"), prompts) == [TOKENS, 0]


def test_records_that_were_overwritten_are_not_listed_after_a_restart(start):
    with start(disk={"disk_size": "2MiB"}) as first:
        prompts = written(first, first.attach("a"), 50)
        kept = disk_of(first).pages // BLOCKS
    second = start(disk={"disk_size": "2MiB"})
    assert hits(second.attach("a"), prompts) == [0] * (50 - kept) + [TOKENS] * kept
    assert (kept, second.counters(0).get("damaged_disk_pages")) == (32, None)


@pytest.mark.parametrize(("size", "kept"), [("2MiB", 32), ("16MiB", 40)])
def test_a_resized_slab_keeps_what_fits(start, size, kept):
    with start() as first:
        prompts = written(first, first.attach("a"), 40)
    second = start(disk={"disk_size": size})
    assert hits(second.attach("a"), prompts) == [TOKENS] * kept + [0] * (40 - kept)


def test_a_second_deployment_on_the_folder_is_refused_or_kept_apart(start):
    first = start()
    prompts = only_on_disk(first, worker := first.attach("a"))
    assert hits(start(name="other").attach("a"), prompts) == [0]
    config, placement = first.config, first.shards[0].describe().placement
    twin = type(first.shards[0].disk.keeper)(config, placement, None, None)
    twin._publisher, twin._since = first.shards[0].publisher, 0.0
    twin._open()
    assert "another shard is using it" in str(twin.refusal)
    assert hits(worker, prompts) == [TOKENS]


def test_a_later_releases_slab_is_refused_and_left_as_it_is(start, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(slab_format, "SLAB_FORMAT_VERSION", 2)
        with start() as first:
            written(first, first.attach("a"))
            slab = folder_of(first) / "slab"
    before = slab.read_bytes()
    assert "its format is 2, and this release reads 1" in disk_of(start()).failure
    assert slab.read_bytes() == before


@pytest.mark.parametrize(
    ("path", "size", "cause"),
    [
        ("missing/kv", "8MiB", "there is no folder"),
        ("file", "8MiB", "File exists"),
        ("kv", "1000TiB", "its filesystem has room for"),
    ],
)
def test_a_wrong_path_or_size_is_one_line_and_memory_serves(start, tmp_path, path, size, cause):
    (tmp_path / "file").touch()
    cluster = start(disk={"disk_path": tmp_path / path, "disk_size": size})
    stats = disk_of(cluster)
    assert (stats.state, cause in stats.failure, "\n" in stats.failure) == ("failed", True, False)
    assert stats.failure.startswith(f"pool.disk_path: cannot use {tmp_path / path}")
    worker = cluster.attach("a")
    assert hits(worker, [saved_prompt(worker, BLOCKS)]) == [TOKENS]


def test_a_disk_that_is_mounted_late_is_taken_up(start, tmp_path):
    cluster = start(disk={"disk_path": tmp_path / "mount/kv"})
    (tmp_path / "mount").mkdir()
    eventually(lambda: disk_of(cluster).state == "ready")
    worker = cluster.attach("a")
    assert hits(worker, only_on_disk(cluster, worker)) == [TOKENS]


def test_the_files_are_private_whatever_they_were(start, stopped):
    folder, _ = stopped
    for each in (folder, *folder.iterdir()):
        each.chmod(0o777)
    start()
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())}
    assert modes == {folder.name: 0o700, "slab": 0o600, "journal": 0o600}


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_is_still_read(start, monkeypatch, number):
    monkeypatch.setattr(writer, "_RETRY_S", 0.01)
    cluster = start()
    prompts = only_on_disk(cluster, worker := cluster.attach("a"))
    with monkeypatch.context() as patched:
        patched.setattr(Slab, "write", failing(number))
        lost, *_, last = (saved_prompt(worker, BLOCKS, seed) for seed in range(5))
        eventually(lambda: cluster.counters(0).get("failed_disk_writes"))
        assert hits(worker, [*prompts, lost, last]) == [TOKENS, 0, TOKENS]
        assert os.strerror(number) in disk_of(cluster).failure
        cluster.shards[0].flush()
    cluster.settle()
    assert cluster.counters(0)["unwritten_disk_pages"] == 3 * BLOCKS


def test_a_journal_that_cannot_grow_costs_only_the_next_life(start, monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_S", 0.01)
    monkeypatch.setattr(Journal, "append", failing(errno.ENOSPC))
    cluster = start()
    worker = cluster.attach("a")
    assert hits(worker, only_on_disk(cluster, worker)) == [TOKENS]
    assert cluster.counters(0)["failed_disk_writes"]


def test_a_write_that_hangs_delays_no_save_and_no_load(start, monkeypatch):
    cluster, began, resumed = start(), threading.Event(), threading.Event()
    prompts = only_on_disk(cluster, worker := cluster.attach("a"))

    def hang(*arguments, write=Slab.write):
        began.set()
        resumed.wait()
        write(*arguments)

    monkeypatch.setattr(Slab, "write", hang)
    prompts.append(saved_prompt(worker, BLOCKS))
    assert began.wait(60)
    for seed in range(10):
        assert hits(worker, [saved_prompt(worker, 2 * BLOCKS, seed)]) == [2 * TOKENS]
    assert hits(worker, prompts) == [TOKENS, 0]
    resumed.set()
    cluster.settle()
    assert hits(worker, prompts) == [TOKENS, TOKENS]


@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_a_disk_that_cannot_be_read_is_passed_over_for_a_while(start, monkeypatch, request, fault):
    monkeypatch.setattr(reader, "_PAUSE_S", 600)
    cluster, resumed = start(), threading.Event()
    request.addfinalizer(resumed.set)  # or a failure would keep Python from exiting
    prompts = only_on_disk(cluster, worker := cluster.attach("a"), 3)
    offsets = []

    def read(slab, offset, into):
        offsets.append(offset)
        (resumed.wait if fault == "hangs" else failing(errno.EIO))()

    def hits_after_the_pause():
        with cluster.shards[0].contents as store:
            store.disk._paused_until = 0
        return hits(worker, prompts[1:])

    with monkeypatch.context() as patched:
        patched.setattr(Slab, "read", read)
        patched.setattr(
            cluster.shards[0].disk.reader, "_timeout_s", 0.1 if fault == "hangs" else 60
        )
        assert hits(worker, [*prompts, saved_prompt(worker, BLOCKS)]) == [0, 0, 0, TOKENS]
    assert all(offset < PROMPT_BYTES for offset in offsets), "only the first load tried the disk"
    assert all(map(cluster.counters(0).get, ["failed_disk_reads", "failed_pulls.disk"]))
    resumed.set()
    # The first load's other ranges may fail after it has returned, and begin another pause.
    eventually(lambda: hits_after_the_pause() == [TOKENS] * 2)


def test_a_wiped_folder_ends_the_tier_and_frees_its_room(start):
    cluster = start()
    prompts = only_on_disk(cluster, worker := cluster.attach("a"))
    with (folder_of(cluster) / "slab").open("rb") as slab:
        shutil.rmtree(folder_of(cluster))
        eventually(lambda: not os.fstat(slab.fileno()).st_size)
    assert (disk_of(cluster).state, disk_of(cluster).pages) == ("failed", 0)
    assert hits(worker, [*prompts, saved_prompt(worker, BLOCKS)]) == [0, TOKENS]
    eventually(lambda: not cluster.lookup(prompts[0][0]).tokens)


def test_the_index_forgets_a_wiped_slab_that_takes_many_slices_to_sweep(start, monkeypatch):
    monkeypatch.setattr(Sweeper, "sweep", partialmethod(Sweeper.sweep, 1))
    cluster = start(timeouts={"heartbeat_s": 0.1})
    prompts = only_on_disk(cluster, cluster.attach("a"))
    (folder_of(cluster) / "slab").unlink()
    eventually(lambda: not cluster.lookup(prompts[0][0]).tokens)
    assert disk_of(cluster).state == "failed"


def test_what_is_saved_again_before_the_scan_finds_it_is_not_written_twice(start, monkeypatch):
    cluster = start()
    with cluster.attach("a") as worker:
        prompts = written(cluster, worker)
    restarted_and_waiting(cluster, monkeypatch)
    cluster.attach("b").save(*prompts[0])
    monkeypatch.undo()
    cluster.settle()
    assert (disk_of(cluster).pages, cluster.counters(0).get("disk_written_bytes")) == (BLOCKS, None)
