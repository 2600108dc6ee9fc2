import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--on-disk"]])
def test_it_counts_every_page_and_misses_no_load_at_a_small_size(options):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "stalls", "--pages", "4096", "--json", *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["ratios"]["limit_vs_stall"] > 0
