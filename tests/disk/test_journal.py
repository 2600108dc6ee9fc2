"""Which of a journal's records still stand."""

import errno
import os

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvcluster.disk.folder import Folder
from kvcluster.disk.format import encode_entry
from kvcluster.disk.journal import Journal
from kvcluster.store.disk.records import ALIGNMENT
from tests.disk.samples import SLAB, described, record_of

WHOLE_SLAB = 1 << 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("journal"), "shard")


def journal_of(folder, entries, between=b""):
    frames = (encode_entry(SLAB, *each) for each in entries)
    (folder.path / "journal").write_bytes(between.join([b"", *frames, b""]))
    return Journal(folder, SLAB)


extents = st.tuples(st.integers(0, 15) | st.just(2**51), st.integers(1, 5))


@given(st.lists(extents, max_size=12), st.integers(-1, 20), st.binary(max_size=30))
@example([(0, 2), (1, 2), (2, 2)], 20, b"")
def test_a_record_stands_unless_a_later_one_overlaps_it_or_the_slab_ends(
    folder, written, size, between
):
    entries = [(record_of(*each), position) for position, each in enumerate(written)]
    standing = [
        (record, at)
        for record, at in reversed(entries)
        if record.end <= size * ALIGNMENT
        and all(e.end <= record.offset or record.end <= e.offset for e, _ in entries[at + 1 :])
    ]
    found = journal_of(folder, entries, between).read(size * ALIGNMENT)
    assert described(found) == described(standing)


def test_what_is_appended_after_a_torn_entry_is_read(folder):
    entries = [(record_of(number, 1), number) for number in range(3)]
    journal = journal_of(folder, entries[:2])
    os.truncate(folder.path / "journal", (folder.path / "journal").stat().st_size - 5)
    journal.append(*entries[2])
    assert described(journal.read(WHOLE_SLAB)) == described([entries[2], entries[0]])


def test_a_rewrite_lists_just_its_records_at_the_new_position(folder):
    journal = journal_of(folder, [(record_of(0, 1), 0)])
    (folder.path / "journal.new").write_bytes(encode_entry(SLAB, record_of(5, 1), 0) * 3)
    journal.rewrite([record := record_of(1, 1)], 7)
    assert described(journal.read(WHOLE_SLAB)) == described([(record, 7)])


@pytest.mark.parametrize("call", ["open", "fsync"])
def test_a_rewrite_that_fails_says_why_and_leaves_the_old_journal(folder, monkeypatch, call):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "no space")

    journal = journal_of(folder, entries := [(record_of(0, 1), 0)])
    with monkeypatch.context() as patched:
        patched.setattr(os, call, fail)
        with pytest.raises(OSError, match="no space"):
            journal.rewrite([], 1)
    assert described(journal.read(WHOLE_SLAB)) == described(entries)
    assert os.listdir(folder.path) == ["journal"]
