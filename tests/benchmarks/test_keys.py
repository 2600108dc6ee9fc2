import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_keys_reports_its_ratio_and_which_baseline_ran():
    command = [sys.executable, "-m", "benchmarks", "keys", "--rounds", "2", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    ours, other = (report["figures"][name]["median"] for name in ("keys", "vllm"))
    assert report["ratios"] == {"keys_vs_vllm": pytest.approx(other / ours)}
    assert "vLLM" in report["settings"]["baseline"]
