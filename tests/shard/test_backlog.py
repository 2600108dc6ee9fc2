from kvcluster.shard.backlog import Backlog


def test_a_page_that_comes_and_goes_cancels_out():
    backlog = Backlog([b"a", b"b"])
    backlog.note([b"b", b"old", b"back"], is_stored=False)
    backlog.note([b"back", b"c"], is_stored=True)
    assert (backlog.take_added(1), backlog.take_added(9)) == ([b"a"], [b"c"])
    assert (backlog.take_removed(9), backlog.take_removed(9)) == ([b"old"], [])
