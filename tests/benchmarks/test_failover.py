import pytest

from benchmarks import failover


@pytest.mark.slow
def test_a_live_deployment_hits_through_a_resharding_and_after_each_failover():
    """The run itself fails on a wrong byte, or if hits do not come back."""
    figures = failover.run(rounds=1).figures
    assert figures["resharded"].median > 10
    assert figures["hits_while_resharding"].median > 0
    assert {"cluster_failover", "sentinel_failover"} <= set(figures)
