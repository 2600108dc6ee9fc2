import pytest

from benchmarks import fleet


@pytest.mark.slow
def test_every_size_is_served_routed_and_republished():
    """The run itself fails on a miss, a wrong route, or a key that does not come back."""
    report = fleet.run(num_shards=8, num_blocks=20_000, rate=20, seconds=0.2)
    for case in ("tenth", "quarter", "whole", "cluster"):
        assert report.figures[f"{case}_rate_reached"].median > 0
    assert report.ratios == {"limit_vs_route": 3 / report.figures["quarter_route_cpu"].median}
