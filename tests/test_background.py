import queue

from kvcluster.background import Loop


def test_a_loop_outlives_a_failure_and_ends_when_closed():
    seen, steps = queue.Queue(), iter([lambda: 1 / 0, lambda: seen.put("second")])
    loop = Loop("test", lambda: next(steps)(), None, seen.put, lambda: seen.put("end"))
    loop.start(at_once=True)
    assert isinstance(seen.get(timeout=60), ZeroDivisionError)
    loop.wake()
    assert seen.get(timeout=60) == "second"
    loop.close()
    assert seen.get_nowait() == "end"


def test_a_step_sets_the_length_of_the_next_rest():
    seen, rests = queue.Queue(), iter([0, None])
    loop = Loop("test", lambda: (seen.put("step"), next(rests))[1], period_s=3600)
    loop.start(at_once=True)
    assert [seen.get(timeout=60), seen.get(timeout=60)] == ["step", "step"]
    loop.close()
