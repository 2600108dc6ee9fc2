import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def medians_of(name):
    command = [sys.executable, "-m", "benchmarks", name, "--rounds", "1", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    return report, {figure: each["median"] for figure, each in report["figures"].items()}


def test_step_cache_reports_skips_and_errors_and_that_its_weights_are_random():
    report, found = medians_of("step-cache")
    assert "random" in report["settings"]["weights"]
    assert (found["threshold_0_skipped"], found["threshold_0_error"]) == (0, 0)
    assert found["half_skipped"] == report["settings"]["steps"] / 2
    assert found["half_error"] > 0
    assert report["ratios"]["step_cache_vs_none"] == pytest.approx(found["none"] / found["half"])


@pytest.mark.download
def test_smollm2_is_exact_when_all_is_recomputed_and_closer_by_default_than_with_none():
    report, found = medians_of("blend")
    assert found["divergence_1"] < 1e-3
    assert found["divergence_0.15"] < found["divergence_0"] / 2
    assert report["settings"]["pulled_bytes_in_warm_up"] > 0
    assert report["ratios"]["blend_vs_prefill"] == pytest.approx(found["prefill"] / found["blend"])
