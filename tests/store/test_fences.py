from kvcluster.store.invalidation import Fences, Selector
from kvcluster.store.records import Origin
from tests.builders import Clock

OLD, ORIGIN = Selector(weights="old"), Origin(b"", "old")


def test_a_late_first_round_does_not_put_a_lifted_fence_back():
    clock = Clock()
    fences = Fences(clock)
    fences.set(OLD, b"first", 125)
    assert not fences.admit(ORIGIN, began_at=3)
    clock.now = 1
    fences.set(OLD, b"first", 0)
    clock.now = 2
    fences.set(OLD, b"first", 125)
    assert fences.admit(ORIGIN, began_at=3)
    assert not fences.admit(ORIGIN, began_at=0.5)
    fences.set(OLD, b"second", 125)
    assert not fences.admit(ORIGIN, began_at=3)
