import json

import pytest

from benchmarks.disk_restart import bytes_per_page
from tests.benchmarks.commands import benchmark


@pytest.mark.slow
def test_disk_reports_every_ratio_and_leaves_no_file(tmp_path):
    small = ("--size=32MiB", "--rounds=1", "--pages=4096", "--no-peers")
    done = benchmark("disk", *small, "--folder", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    medians = {name: figure["median"] for name, figure in report["figures"].items()}
    fastest = max(medians[f"raw_{threads}_threads"] for threads in (4, 8, 16))
    assert report["ratios"]["disk_vs_raw"] == pytest.approx(medians["disk"] / fastest)
    assert set(report["not_measured"]) == {"disk_vs_lmcache", "disk_vs_lmcache_64kib"}
    assert 0 < medians["first_hit"] <= medians["republish"]
    assert not list(tmp_path.iterdir())


def test_a_page_on_disk_takes_under_200_bytes_of_memory():
    samples = bytes_per_page(num_pages=1 << 15, record_pages=16)
    assert 61 < min(samples) <= max(samples) < 200  # a key and a checksum alone have 61
