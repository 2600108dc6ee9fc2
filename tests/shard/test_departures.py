from kvcluster.shard import departures


def test_only_the_latest_are_remembered_and_causes_do_not_crowd_each_other(monkeypatch):
    monkeypatch.setattr(departures, "_REMEMBERED", 2)
    log = departures.Departures()
    log.on_eviction(lambda _: None)([b"cold"])
    log.invalidated([b"a", b"b", b"c", b"d", b"e"])
    causes = {key: [why for _, why in log.recall([key])] for key in (b"cold", b"c", b"d", b"e")}
    assert causes == {b"cold": ["evicted"], b"c": [], b"d": ["invalidated"], b"e": ["invalidated"]}
