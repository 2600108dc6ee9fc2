"""Where the ring puts records."""

from hypothesis import given
from hypothesis import strategies as st

from kvcluster.store.disk.records import ALIGNMENT, Record
from kvcluster.store.disk.ring import MAX_STEPS, Ring
from tests.store.stores import ORIGIN

writes = st.tuples(st.integers(1, 3), st.integers(1, 5), st.sampled_from(["keep", "hold", "abort"]))


def record_at(offset, stride, count):
    return Record(offset, stride, count, bytes(count), ORIGIN)


@given(st.integers(3, 20), st.lists(writes, min_size=10, max_size=40))
def test_a_write_takes_only_room_that_is_free_or_was_cleared(size, steps):
    ring, standing, held = Ring(size * ALIGNMENT), set(), set()

    def clear(record, laps):
        if record not in held:
            standing.remove(record)
        return record not in held

    for units, wanted, fate in steps:
        offset, count = ring.make_room(units * ALIGNMENT, wanted, clear)
        if not count:
            ends = [0, *sorted(at for each in held for at in (each.offset, each.end))]
            gaps = zip(ends[::2], [*ends[1::2], size * ALIGNMENT], strict=True)
            assert all(stop - start < units * ALIGNMENT for start, stop in gaps), "there was room"
            held.clear()
            continue
        record = record_at(offset, units * ALIGNMENT, count)
        assert (count <= wanted, 0 <= offset < record.end <= size * ALIGNMENT) == (True, True)
        assert all(each.end <= offset or record.end <= each.offset for each in standing)
        ring.place(record)
        if fate == "abort":
            ring.take_back(record)
        else:
            standing.add(record)
            held.update([record] if fate == "hold" else [])
        assert sorted(ring, key=id) == sorted(standing, key=id)


def test_a_restored_ring_goes_on_from_its_hand():
    records = [record_at(number * ALIGNMENT, ALIGNMENT, 1) for number in range(4)]
    ring = Ring(4 * ALIGNMENT, reversed(records), hand=3 * ALIGNMENT)
    assert list(ring) == [records[3], *records[:3]]
    assert ring.make_room(ALIGNMENT, 2, lambda *_: True) == (3 * ALIGNMENT, 1)


def test_a_long_search_comes_in_slices_and_still_counts_its_laps():
    count, asked = 4 * MAX_STEPS, []
    records = [record_at(number * ALIGNMENT, ALIGNMENT, 1) for number in range(count)]
    ring, found = Ring(count * ALIGNMENT, records), None
    while found is None or ring.is_seeking:
        before = len(asked)
        found = ring.make_room(ALIGNMENT, 1, lambda _, laps: asked.append(laps) or laps == 1)
        assert len(asked) - before <= MAX_STEPS
    assert (found, asked) == ((0, 1), [0] * count + [1])
