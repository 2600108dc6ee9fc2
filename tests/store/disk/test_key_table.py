"""The key table answers as a dict would."""

from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from kvcluster.store.disk import key_table
from kvcluster.store.disk.key_table import ABSENT, KeyTable

KEYS = [b"key%d" % number for number in range(12)]
changes = st.lists(st.tuples(st.sampled_from(KEYS), st.just(ABSENT) | st.integers(0, 2**62)))


@given(st.lists(changes, max_size=8), st.integers(1, 8))
def test_it_agrees_with_a_dict_however_often_it_is_sorted(batches, max_recent):
    table, expected = KeyTable(), dict.fromkeys(KEYS, ABSENT)
    with patch.object(key_table, "_MAX_RECENT", max_recent):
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
