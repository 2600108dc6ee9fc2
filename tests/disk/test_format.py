"""The readers take any bytes, and return only what was written."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from xxhash import xxh3_64_digest

from kvcluster.disk import format as slab_format
from kvcluster.disk.format import (
    HEADER_COPY_BYTES,
    Header,
    decode_header,
    decode_journal,
    encode_entry,
    encode_header,
)
from kvcluster.errors import DiskError
from kvcluster.store.disk.ledger import MAX_ENTRIES, Ledger
from kvcluster.store.disk.records import ALIGNMENT
from kvcluster.store.disk.roll_call import Roll
from kvcluster.store.disk.tier import DiskTier
from tests.disk.samples import ORIGIN, PROFILE, SLAB, described, header_of, record_of

WRITTEN = [(record_of(4 * number, number + 1), number) for number in range(4)]
FRAMES = [encode_entry(SLAB, *each) for each in WRITTEN]
BODY_START = 22
"""Past the frame's own fields and the version."""

noise = st.lists(st.binary(max_size=24) | st.sampled_from([b"KVCJ", b"KVCS", b"\1\0"])).map(
    b"".join
)
splices = st.tuples(st.integers(0, 4000), st.integers(0, 40), st.binary(max_size=8))
values = st.recursive(
    st.sampled_from([None, True, 0.5, -1, 0, 1, ALIGNMENT, 2**63, 2**64 - 1, "", b"", bytes(8)])
    | st.binary(max_size=20),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=2)
    ),
    max_leaves=4,
)


def framed(magic, seed, content, version=1):
    """Follows docs/disk.md, and shares no code with the writer."""
    number, body = int.from_bytes(seed, "little"), struct.pack("<H", version) + content
    length = struct.pack("<I", len(body))
    checksum, length_check = (xxh3_64_digest(each, seed=number) for each in (body, length))
    return magic + checksum + length + length_check[:4] + body


def both(first, second):
    return first.ljust(HEADER_COPY_BYTES, b"\0") + second


def spliced(data, at, length, inserted):
    at %= len(data) + 1
    return data[:at] + inserted + data[at + length :]


def variants(value, new):
    """Yields the value with each of its parts in turn replaced."""
    yield new
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: each} for each in variants(part, new))
    elif isinstance(value, list):
        for at, part in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in variants(part, new))


def check_entry(content):
    """Whatever is read from it is something that a shard can hold and write again."""
    found = list(decode_journal(SLAB, framed(b"KVCJ", SLAB, content) + FRAMES[0]))
    assert described(found[-1:]) == described(WRITTEN[:1])
    for record, position in found[:-1]:
        assert 0 <= record.offset < record.end
        assert not record.offset % ALIGNMENT
        assert {len(record.page(at).checksum) for at in range(record.num_pages)} == {8}
        again = decode_journal(SLAB, encode_entry(SLAB, record, position))
        assert described(again) == described(found[:1])
        (disk := DiskTier(1 << 20, float, [], None)).restore(record)
        assert disk.use(0).num_pages == len(record.keys())


def check_header(content):
    found = decode_header(both(framed(b"KVCS", b"", content), encode_header(header_of(0))))
    assert decode_header(encode_header(found)) == found
    assert found.ledger.voider()(ORIGIN, found.ledger.position) is False


def test_the_documented_frame_is_what_is_written_and_read():
    header = encode_header(header_of(3))
    assert header == framed(b"KVCS", b"", header[BODY_START:])
    assert FRAMES[0] == framed(b"KVCJ", SLAB, FRAMES[0][BODY_START:])
    assert decode_header(header) == header_of(3)
    assert described(decode_journal(SLAB, b"".join(FRAMES))) == described(WRITTEN)


@given(noise)
def test_arbitrary_bytes_hold_nothing_and_hide_nothing(data):
    assert decode_header(data) is None
    assert decode_header(both(data, encode_header(header_of(1)))) == header_of(1)
    assert described(decode_journal(SLAB, data.join([b"", *FRAMES, b""]))) == described(WRITTEN)


@given(st.lists(splices, min_size=1, max_size=3))
def test_a_damaged_journal_gives_just_the_entries_that_are_still_whole(damage):
    data = b"".join(FRAMES)
    for each in damage:
        data = spliced(data, *each)
    whole = [entry for entry, frame in zip(WRITTEN, FRAMES, strict=True) if frame in data]
    assert described(decode_journal(SLAB, data)) == described(whole)


@given(st.permutations([1, 2]), st.tuples(*[st.none() | splices] * 2))
def test_the_newest_whole_copy_of_the_header_counts(generations, damage):
    frames = [encode_header(header_of(each)) for each in generations]
    copies = [spliced(f, *each) if each else f for f, each in zip(frames, damage, strict=True)]
    data, whole = both(*copies), []
    for generation, frame, start in zip(generations, frames, (0, HEADER_COPY_BYTES), strict=True):
        whole += [generation] if data.startswith(frame, start) else []
    assert decode_header(data) == (header_of(max(whole)) if whole else None)


def test_no_flipped_bit_and_no_truncation_goes_unseen():
    for frame, read in (
        (FRAMES[0], lambda data: list(decode_journal(SLAB, data))),
        (encode_header(header_of(1)), decode_header),
    ):
        for at in range(len(frame)):
            assert not read(frame[:at])
            assert not read(spliced(frame, at, 1, bytes([frame[at] ^ 1 << at % 8])))


@given(st.binary(max_size=40), splices)
def test_a_good_checksum_over_arbitrary_bytes_harms_nothing(content, splice):
    for check, frame in ((check_entry, FRAMES[1]), (check_header, encode_header(header_of(1)))):
        check(content)
        check(spliced(frame[BODY_START:], *splice))


@given(values)
def test_a_good_checksum_over_a_wrong_value_in_any_field_harms_nothing(value):
    entry = msgpack.decode(FRAMES[1][BODY_START:])
    for each in variants(entry, value):
        check_entry(msgpack.encode(each))
    for each in variants(msgpack.decode(msgpack.encode(PROFILE)), value):
        check_entry(msgpack.encode([*entry[:-1], msgpack.encode(each)]))
    for each in variants(msgpack.decode(encode_header(header_of(1))[BODY_START:]), value):
        check_header(msgpack.encode(each))


@pytest.mark.parametrize(
    "content",
    [b"\x91" * 400_000, b"\x81\xa1x" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff"],
    ids=["deep arrays", "deep maps", "a huge array", "a huge map"],
)
def test_a_body_that_would_exhaust_the_stack_or_the_memory_is_passed_over(content):
    check_entry(content)
    check_header(content)
    check_header(b"\x81\xa6ledger\x81\xa7entries" + content)


def test_false_frames_that_claim_long_bodies_are_not_hashed(monkeypatch):
    hashed = []

    def checksum(data, seed):
        hashed.append(len(data))
        return xxh3_64_digest(data, seed=seed)

    monkeypatch.setattr(slab_format, "xxh3_64_digest", checksum)
    data = (b"KVCJ" + bytes(8) + struct.pack("<I", 20_000)) * 4000 + FRAMES[0]
    assert described(decode_journal(SLAB, data)) == described(WRITTEN[:1])
    assert sum(hashed) <= len(data)


def test_another_slabs_journal_and_another_versions_entries_are_passed_over():
    assert not list(decode_journal(b"slab id2", b"".join(FRAMES)))
    assert not list(decode_journal(SLAB, framed(b"KVCJ", SLAB, FRAMES[0][BODY_START:], 2)))


def test_a_later_version_in_either_copy_is_refused():
    copies = [framed(b"KVCS", b"", b"anything", 2), encode_header(header_of(1))]
    for order in (copies, copies[::-1]):
        with pytest.raises(DiskError, match="its format is 2"):
            decode_header(both(*order))


def test_a_full_ledger_and_a_large_roll_fit_the_header():
    ids = [b"%08d" % number for number in range(4000)]
    counts = dict.fromkeys(ids, 60_000)
    entries = {(SLAB, 2**31 + number): (bytes(16),) * 3 for number in range(MAX_ENTRIES)}
    header = Header(SLAB, 1, Roll(counts, frozenset(ids)), Ledger(entries, counts))
    assert decode_header(encode_header(header)) == header
    with pytest.raises(DiskError, match="outgrown"):
        encode_header(Header(bytes(HEADER_COPY_BYTES), 1, Roll(), Ledger()))
