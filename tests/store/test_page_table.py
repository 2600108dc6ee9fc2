"""The page table answers as a dict would, and keeps each of its parts small."""

from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from kvcluster.store import page_table, split_dict
from kvcluster.store.page_table import SEGMENT_PAGES, PageTable
from kvcluster.store.records import Page
from kvcluster.store.voids import Voids
from tests.store.stores import ORIGIN, chain

KEYS = chain("a", 24)


def pages_of(keys):
    return [Page(key, 0, ORIGIN, 1) for key in keys]


@given(st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from(KEYS)))), st.integers(0, 24))
def test_it_agrees_with_a_dict_before_and_after_it_splits(steps, max_whole):
    with (
        patch.object(split_dict, "_MAX_WHOLE", max_whole),
        patch.object(page_table, "SEGMENT_PAGES", 5),
    ):
        table, expected = PageTable(Voids()), {}
        for adds, keys in steps:
            if adds:
                pages = pages_of(keys)
                assert table.add(pages) == [p for p in pages if expected.setdefault(p.key, p) is p]
            else:
                table.remove([expected.pop(key) for key in keys if key in expected])
            assert table.find(KEYS) == list(map(table.get, KEYS)) == list(map(expected.get, KEYS))
            assert table.has(KEYS) == [key in expected for key in KEYS]
            assert (list(table), len(table)) == (list(expected.values()), len(expected))


def test_a_large_table_has_only_small_parts_and_keeps_nothing_of_removed_pages():
    table, pages = PageTable(Voids()), pages_of(chain("a", 100_000))
    for start in range(0, len(pages), 500):
        table.add(pages[start : start + 500])
    assert max(map(len, [table._by_key._whole, *table._by_key._parts])) < len(pages) / 200
    assert max(map(len, table.slices())) == SEGMENT_PAGES
    table.remove(pages[::2]), table.remove(pages[1::2])
    assert [each.pages for each in table._segments] == [[]]


def test_a_walk_meets_each_page_that_stays_once_while_others_come_and_go():
    table = PageTable(Voids())
    table.add(pages := pages_of(chain("a", 3 * SEGMENT_PAGES)))
    met = next(slices := table.slices())
    table.remove(pages[SEGMENT_PAGES::2]), table.add(pages_of(chain("b", 10)))
    met += [page for some in slices for page in some if page.key[1:2] == b"a"]
    assert met == pages[:SEGMENT_PAGES] + pages[SEGMENT_PAGES + 1 :: 2]
