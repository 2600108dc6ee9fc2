"""What a ledger voids, as it learns and forgets."""

from itertools import product
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from kvcluster.store.disk import ledger as module
from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.invalidation import Selector
from kvcluster.store.records import Origin

ORIGINS = [
    Origin(b"namespace", *each) for each in product(["", "v1"], [None, b"lora"], [None, b"a", b"b"])
]
selectors = st.builds(
    Selector,
    weights=st.sampled_from([None, "", "v1"]),
    lora=st.sampled_from([None, b"lora"]),
    salt=st.sampled_from([None, b"a", b"b"]),
)


def ledger_of(*selectors):
    ledger = Ledger()
    for number, selector in enumerate(selectors, 1):
        ledger.merge(Ledger.of(b"author", number, selector))
    return ledger


@given(st.lists(selectors, max_size=4))
def test_a_record_is_void_just_if_a_later_selector_matches_it(history):
    is_void = ledger_of(*history).voider()
    for origin, position in product(ORIGINS, range(len(history) + 1)):
        assert is_void(origin, position) == any(each.matches(origin) for each in history[position:])
    assert is_void(ORIGINS[0], len(history) + 1), "it is from a ledger that has been lost"


def test_a_record_older_than_the_kept_entries_is_void(monkeypatch):
    monkeypatch.setattr(module, "MAX_ENTRIES", 2)
    ledger = ledger_of(*[Selector(weights="other")] * 3)
    assert [ledger.voider()(ORIGINS[0], at) for at in range(4)] == [True, False, False, False]
    assert (len(ledger.entries), ledger.counts()) == (2, {b"author": 3})


def test_it_loses_nothing_to_another_that_has_forgotten_what_it_knows(monkeypatch):
    ledger = ledger_of(*(history := [Selector(weights="other")] * 3))
    monkeypatch.setattr(module, "MAX_ENTRIES", 1)
    forgetful = ledger_of(*history)
    monkeypatch.undo()
    ledger.merge(forgetful)
    assert (ledger.position, ledger.voider()(ORIGINS[0], 0)) == (3, False)


numbers = st.integers(0, 2)


@given(
    st.lists(st.tuples(numbers, numbers | selectors), min_size=8, max_size=20), st.integers(1, 6)
)
def test_merging_in_any_order_voids_all_that_was_written_before_the_news(steps, max_entries):
    """Each ledger is an author too. The model of each never forgets, and keeps for each entry the
    last position at which a record could be written without it."""
    ledgers, models = [Ledger() for _ in range(3)], [{} for _ in range(3)]
    with patch.object(module, "MAX_ENTRIES", max_entries):
        for at, source in steps:
            ledger, model, author = ledgers[at], models[at], bytes([at])
            if isinstance(source, Selector):
                number = 1 + sum(each[0] == author for each in model)
                news, entries = Ledger.of(author, number, source), [(author, number, source)]
            else:
                news, entries = ledgers[source].copy(), list(models[source])
            before = ledger.position
            ledger.merge(news)
            assert (ledger.position > before) == any(each not in model for each in entries)
            model |= {each: before for each in entries if each not in model}
            is_void = ledger.voider()
            for (_, _, selector), position in model.items():
                assert all(is_void(each, position) for each in filter(selector.matches, ORIGINS))
            assert not any(is_void(each, ledger.position) for each in ORIGINS)
            assert (sum(ledger.counts().values()), len(ledger.entries) <= max_entries) == (
                len(model),
                True,
            )
