from kvcluster.rpc.breaker import Breaker
from tests.builders import Clock


def test_it_rests_and_then_admits_one_trial_at_a_time():
    clock = Clock()
    breaker = Breaker(1, clock)

    def admitted_at(now):
        clock.now = now
        return sum(breaker.admits(10) for _ in range(3))

    assert admitted_at(0) == 3
    breaker.trip()
    assert [admitted_at(now) for now in (0.9, 1, 10.9, 11)] == [0, 1, 0, 1]
    breaker.trip()
    assert [admitted_at(now) for now in (11.9, 12)] == [0, 1]
    breaker.reset()
    assert admitted_at(12) == 3
