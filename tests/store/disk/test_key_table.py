"""The key table answers as a dict would."""

from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from kvcluster.store.disk import key_table
from kvcluster.store.disk.key_table import ABSENT, KeyTable

KEYS = [b"key%d" % number for number in range(12)]
changes = st.lists(st.tuples(st.sampled_from(KEYS), st.just(ABSENT) | st.integers(0, 2**62)))


@given(st.lists(changes, max_size=20), st.integers(1, 8), st.integers(1, 12))
def test_it_agrees_with_a_dict_however_often_it_is_sorted(batches, max_recent, step):
    table, expected = KeyTable(), dict.fromkeys(KEYS, ABSENT)
    with patch.multiple(key_table, _MAX_RECENT=max_recent, _MERGE_STEP=step, _KEYS_PER_STEP=3):
        for batch in batches:
            table.set([key for key, _ in batch], [value for _, value in batch])
            expected.update(batch)
            assert table.get(KEYS) == list(expected.values())
    assert table.get([]) == []


def test_removed_keys_take_no_room():
    table, keys = KeyTable(), [b"%d" % number for number in range(key_table._MAX_RECENT)]
    table.set(keys, range(len(keys)))
    assert (len(table._hashes), table.get(keys)) == (len(keys), list(range(len(keys))))
    table.set(keys, [ABSENT] * len(keys))
    assert (len(table._hashes), table._recent) == (0, {})


def test_no_change_copies_more_than_a_step_of_a_large_table():
    table, keys = KeyTable(), [b"%d" % number for number in range(3 * key_table._MERGE_STEP)]
    with patch.object(key_table, "_merged", wraps=key_table._merged) as merged:
        for start in range(0, len(keys), 256):
            merged.reset_mock()
            table.set(keys[start : start + 256], range(start, start + 256))
            assert sum(len(each.args[0]) for each in merged.mock_calls) <= key_table._MERGE_STEP
    assert len(table._hashes) > 2 * key_table._MERGE_STEP
    assert table.get(keys) == list(range(len(keys)))
