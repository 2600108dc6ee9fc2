from hypothesis import given
from hypothesis import strategies as st

from kvcluster.memory.extents import Extent, batches, joined, joint_runs
from kvcluster.memory.medium import Slots


def pages(*numbers):
    return [10 * number for number in numbers]


def addresses(extents):
    return [offset + n for offset, size in extents for n in range(size)]


def test_neighbouring_pages_join_only_in_rising_order():
    assert joined(pages(0, 1, 2, 5, 4), 10) == [(0, 30), (50, 10), (40, 10)]
    assert joined(pages(7), 10) == [(70, 10)]
    assert joined([], 10) == []


def test_pages_join_only_where_they_are_neighbours_at_both_ends():
    assert joint_runs(pages(1, 2, 3, 5, 4), pages(6, 7, 1, 2, 3), 10) == (
        [(10, 20), (30, 10), (50, 10), (40, 10)],
        [(60, 20), (10, 10), (20, 10), (30, 10)],
    )


def test_a_part_of_packed_slots_is_one_extent():
    part = Slots.packed(None, 5, 4, 10).part(1, 3)
    assert (part.extents(), part.num_bytes) == ([(15, 20)], 20)


@given(
    st.lists(st.builds(Extent, st.integers(0, 999), st.integers(1, 30)), max_size=8),
    st.integers(1, 50),
    st.integers(1, 4),
)
def test_batches_keep_every_byte_in_order_and_fill_up_to_a_limit(extents, max_bytes, max_count):
    cut = list(batches(extents, max_bytes, max_count))
    assert [address for batch in cut for address in addresses(batch)] == addresses(extents)
    sizes = [(len(addresses(batch)), len(batch)) for batch in cut]
    assert all(0 < size <= max_bytes and count <= max_count for size, count in sizes)
    assert all(size == max_bytes or count == max_count for size, count in sizes[:-1])
