import threading

import pytest

from kvcluster.errors import TransferError
from kvcluster.transport.nccl.lane import Lane


@pytest.fixture
def lane():
    lane = Lane()
    yield lane
    lane.close()


def test_a_claim_excludes_others_and_is_good_for_one_job(lane):
    assert lane.claim(b"a", 0, 60)
    lane.unclaim(b"b")
    assert not lane.claim(b"b", 0, 60)
    assert lane.run(b"a", lambda: 7, 60).result() == 7
    with pytest.raises(TransferError, match="lapsed"):
        lane.run(b"a", lambda: 7, 60)
    assert lane.claim(b"b", 0, 60)


def test_an_unused_claim_lapses_and_its_late_holder_is_refused(lane):
    assert lane.claim(b"dead", 0, 0.02)
    assert lane.claim(b"next", 60, 60)
    with pytest.raises(TransferError, match="lapsed"):
        lane.run(b"dead", lambda: 7, 60)


def test_a_running_job_keeps_the_lane_and_nobody_waits_behind_an_overdue_one(lane):
    release = threading.Event()
    lane.claim(b"a", 0, 0)
    job = lane.run(b"a", release.wait, 0)
    lane.unclaim(b"a")
    assert not lane.claim(b"b", 86_400, 60)
    release.set()
    job.result()
    assert lane.claim(b"b", 0, 60)


def test_a_job_that_raises_frees_the_lane(lane):
    lane.claim(b"a", 0, 60)
    assert isinstance(lane.run(b"a", lambda: 1 / 0, 60).exception(), ZeroDivisionError)
    assert lane.claim(b"b", 0, 60)
