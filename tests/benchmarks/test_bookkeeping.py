import pytest

from benchmarks.bookkeeping import bytes_per_page
from benchmarks.redis_servers import private_redis


@pytest.mark.slow
def test_a_shard_keeps_under_500_bytes_for_a_page_of_a_long_prompt(tmp_path):
    with private_redis(tmp_path) as url:
        samples = bytes_per_page(url, num_pages=32_768, num_blocks=512)
    assert 44 < min(samples) <= max(samples) < 500  # a key alone has 44
