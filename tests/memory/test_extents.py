from kvcluster.memory.extents import Extent, batches, cut, joined, joint_pieces


def pages(*numbers):
    return [Extent(10 * number, 10) for number in numbers]


def test_pages_join_only_where_they_are_neighbours_at_both_ends():
    assert list(joint_pieces(pages(1, 2, 3, 5, 4), pages(6, 7, 1, 2, 3))) == [
        ((10, 20), (60, 20)),
        ((30, 10), (10, 10)),
        ((50, 10), (20, 10)),
        ((40, 10), (30, 10)),
    ]


def test_batches_keep_both_limits_and_never_split_a_page():
    three = pages(1, 2, 3)
    assert list(batches(three, 25, 9)) == list(batches(three, 99, 2)) == [slice(0, 2), slice(2, 3)]
    assert list(batches(three, 1, 9)) == [slice(0, 1), slice(1, 2), slice(2, 3)]
    assert list(batches([], 1, 1)) == []


def test_a_span_of_joined_pages_is_cut_across_their_ends():
    pieces = joined(pages(0, 1, 2, 5, 4))
    assert pieces == [(0, 30), (50, 10), (40, 10)]
    assert list(cut(pieces, range(5, 43), 20)) == [(5, 20), (25, 5), (50, 10), (40, 3)]
    assert list(cut(pieces, range(30, 30), 20)) == joined([]) == []
