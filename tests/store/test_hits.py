from hypothesis import given
from hypothesis import strategies as st

from kvcluster.pool.parts import Chunked
from kvcluster.store.hits import longest_hit


def rows(*pictures):
    return [[mark == "#" for mark in picture] for picture in pictures]


def test_every_slice_must_agree_on_the_boundary():
    assert longest_hit(rows("#####.", ".##.##", "..#.#."), [None, 2, 1], 6) == 3


def test_state_only_at_2n_and_state_only_at_n_give_no_hit():
    assert longest_hit(rows("####", "...#", ".#.."), [None, 1, 1], 4) == 0


def test_a_prompt_shorter_than_the_window_needs_all_of_itself():
    assert [longest_hit(rows(row), [4], 3) for row in ("###", ".##")] == [3, 0]


@given(
    st.lists(
        st.tuples(
            st.text("##.", min_size=9, max_size=9),
            st.none() | st.integers(0, 4) | st.builds(Chunked, st.integers(1, 4)),
        ),
        min_size=1,
        max_size=4,
    ),
    st.integers(0, 9),
)
def test_it_equals_trying_every_boundary(slices, limit):
    def first(tail, n):
        if isinstance(tail, Chunked):
            return n // tail.blocks * tail.blocks
        return 0 if tail is None else max(n - tail, 0)

    def resumes(n):
        return all("." not in row[first(tail, n) : n] for row, tail in slices)

    pictures, tails = zip(*slices, strict=True)
    assert longest_hit(rows(*pictures), tails, limit) == max(filter(resumes, range(limit + 1)))
