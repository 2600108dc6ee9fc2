from kvcluster.shard import departures
from kvcluster.store.records import Removed, Stored


def test_only_the_latest_are_remembered_and_causes_do_not_crowd_each_other(monkeypatch):
    monkeypatch.setattr(departures, "_REMEMBERED", 2)
    log = departures.Departures()
    log.hear([Removed(0, [b"cold"], "evicted"), Removed(0, [b"e"], "spare"), Stored(0, [b"c"])])
    log.hear([Removed(1, [b"a", b"b", b"c", b"d", b"e"], "invalidated")])
    causes = {key: [why for _, why in log.recall([key])] for key in (b"cold", b"c", b"d", b"e")}
    assert causes == {b"cold": ["evicted"], b"c": [], b"d": ["invalidated"], b"e": ["invalidated"]}
