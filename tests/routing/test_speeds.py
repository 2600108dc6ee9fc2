import math

import pytest

from kvcluster.routing.speeds import SpeedEstimator, Speeds, levelled, should_pull
from tests.builders import Clock


@pytest.mark.parametrize(("link", "pulls"), [(2e9, False), (5e9, True)])
def test_a_gigabyte_is_pulled_only_if_it_beats_the_prefill(link, pulls):
    speeds = Speeds(prefill_tokens_per_s=32_000, link_bytes_per_s=link)
    assert should_pull(8192, 1 << 30, speeds) is pulls


def test_speeds_differ_only_across_a_wide_gap():
    speeds = levelled({"a": 9000, "slow": 1000, "b": 4000, "c": 6000})
    assert speeds == pytest.approx({"a": 6000, "b": 6000, "c": 6000, "slow": 1000})


def test_the_first_real_sample_replaces_the_default():
    speed = SpeedEstimator(1e9, Clock())
    for amount, seconds in [(0, 1), (1, 0), (math.nan, 1), (1, math.inf), (-1, 1)]:
        speed.observe(amount, seconds)
    assert (speed.value, speed.is_measured) == (1e9, False)
    speed.observe(500, 2)
    assert (speed.value, speed.is_measured) == (pytest.approx(250), True)


def test_a_small_sample_counts_for_little():
    speed = SpeedEstimator(1, Clock())
    speed.observe(1e9, 1)
    speed.observe(1e3, 0.001)
    assert speed.value == pytest.approx(1e9, rel=0.01)


def test_probes_undo_a_long_slow_spell():
    clock = Clock()
    speed = SpeedEstimator(1e9, clock)
    for clock.now in range(1000):
        speed.observe(1e7, 1)
    assert not speed.claim_probe()
    for _ in range(4):
        clock.now += 5
        assert [speed.claim_probe(), speed.claim_probe()] == [True, False]
        speed.observe(1e7, 0.01)
    assert speed.value > 0.7e9
