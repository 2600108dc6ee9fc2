import random

from kvcluster.store.eviction.sorted_runs import SortedRuns
from kvcluster.store.records import Run


def test_runs_stay_in_order_as_they_come_and_go():
    chance, runs, kept = random.Random(0), SortedRuns(), []
    for number in range(4000):
        kept.append(run := Run())
        run.place = chance.randrange(50), number
        runs.add(run)
    chance.shuffle(kept)
    while kept:
        assert [run.place for run in runs] == sorted(run.place for run in kept)
        for _ in range(200):
            runs.remove(kept.pop())
    assert not runs
