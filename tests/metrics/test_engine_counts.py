from kvcluster.metrics.catalogue import MISSES, REQUESTS, UNCACHEABLE
from kvcluster.metrics.engine_counts import MAX_LABEL_VALUES, EngineCounts


def test_repeated_and_overtaken_reports_add_nothing():
    counts = EngineCounts()
    for total in (3, 3, 7, 5, 7):
        counts.update(b"a", {"requests": total})
    counts.update(b"b", {"requests": 1, "misses.cold": 1, "loaded_tokens": 64})
    counts.forget(b"a")
    assert counts.snapshot() == {(REQUESTS, ()): 8, (MISSES, ("cold",)): 1}


def test_label_values_are_bounded_and_no_count_is_lost():
    counts = EngineCounts()
    odd = {'uncacheable.a "quoted"\nline': 1, "uncacheable": 1}
    counts.update(b"a", odd | {f"uncacheable.reason{n}": 1 for n in range(100)})
    counts.update(b"b", {"uncacheable.media": 1})
    totals = counts.snapshot()
    assert len(totals) == MAX_LABEL_VALUES + 2
    assert totals[UNCACHEABLE, ("media",)] == 1
    assert totals[UNCACHEABLE, ("other",)] == 102 - MAX_LABEL_VALUES
