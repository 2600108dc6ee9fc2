import pytest

from benchmarks.bookkeeping import bytes_per_page
from benchmarks.filled_index import private_redis
from kvcluster.shard import departures


@pytest.mark.slow
def test_what_grows_with_the_pool_is_under_500_bytes_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr(departures, "_REMEMBERED", 1)  # a log whose size is fixed
    with private_redis(tmp_path) as url:
        samples = bytes_per_page(url, num_pages=32_768, num_blocks=512)
    assert 44 < min(samples) <= max(samples) < 500  # a key alone has 44
