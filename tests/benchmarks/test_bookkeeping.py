import pytest

from benchmarks import bookkeeping


@pytest.mark.slow
def test_a_shard_keeps_under_500_bytes_for_a_page_of_a_long_prompt():
    figure = bookkeeping.run(num_pages=4096).figures["long_prompts"]
    assert 44 < figure.low <= figure.high < 500  # a key alone has 44
