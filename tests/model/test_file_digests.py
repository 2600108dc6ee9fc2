import hashlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from kvcluster.model.file_digests import digest_files

SIZE = 16 << 20
NAMES = ["a.safetensors", "b.safetensors"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, cache):
    (tmp_path / "model").mkdir()
    for name in NAMES:
        (tmp_path / "model" / name).write_bytes(os.urandom(SIZE))
    return tmp_path / "model"


def files_read(folder):
    """Checks the digests, and returns how many files' worth of bytes the kernel gave us."""
    before = psutil.Process().io_counters().read_chars
    digests = digest_files(folder, NAMES)
    num_bytes = psutil.Process().io_counters().read_chars - before
    assert digests == [hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in NAMES]
    return round(num_bytes / SIZE)


def test_eight_processes_at_once_make_one_pass_and_a_restart_none(folder):
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(8, context, initializer=context.Barrier(8).wait) as ranks:
        assert sum(ranks.map(files_read, [folder] * 8)) == len(NAMES)
    assert files_read(folder) == 0


def test_one_changed_byte_has_its_file_read_again_whatever_its_times_are_set_to(folder):
    files_read(folder)
    stat = (folder / NAMES[0]).stat()
    with (folder / NAMES[0]).open("r+b") as file:
        last = os.pread(file.fileno(), 1, SIZE - 1)  # no sample covers it
        os.pwrite(file.fileno(), bytes([last[0] ^ 1]), SIZE - 1)
    os.utime(folder / NAMES[0], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert files_read(folder) == 1


@pytest.mark.parametrize("damage", ["", "[]", '{"a.safetensors": 5}'])
def test_a_damaged_record_is_written_anew(folder, cache, damage):
    files_read(folder)
    (record,) = cache.rglob("*.json")
    record.write_text(damage)
    assert [files_read(folder), files_read(folder)] == [2, 0]


def test_a_record_that_others_could_write_is_not_trusted(folder, cache):
    files_read(folder)
    (cache / "kvcluster/digests").chmod(0o777)
    assert files_read(folder) == 2


def test_without_a_cache_folder_the_temporary_one_serves(folder, cache):
    cache.write_text("not a folder")
    assert [files_read(folder), files_read(folder)] == [2, 0]


def test_with_nowhere_to_write_every_call_reads(folder, cache, monkeypatch):
    cache.write_text("not a folder")
    monkeypatch.setattr(tempfile, "tempdir", str(cache))
    assert [files_read(folder), files_read(folder)] == [2, 2]
