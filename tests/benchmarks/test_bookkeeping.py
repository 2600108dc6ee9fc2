import pytest

from benchmarks import bookkeeping


@pytest.mark.slow
def test_a_shard_keeps_under_500_bytes_for_a_page():
    for figure in bookkeeping.run(num_pages=8192).figures.values():
        assert 44 < figure.low <= figure.high < 500  # a key alone has 44
