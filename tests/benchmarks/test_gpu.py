import json

import pytest

from benchmarks import gpu
from benchmarks.shapes import Shape


def test_without_a_gpu_every_ratio_is_not_measured(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "has_gpu", lambda: False)
    gpu.command(as_json=True)
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert (report["ratios"], set(report["not_measured"])) == ({}, set(gpu.RATIOS))
    assert "needs a GPU" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_step_runs_and_verifies_its_bytes(device):
    plan = gpu.Plan(device, Shape(2, 1, 8), num_pages=4, rounds=1, matrix_size=64, watch_s=0.01)
    report = gpu.run(plan)
    assert set(report.ratios) == set(gpu.RATIOS)
    assert all(ratio > 0 for ratio in report.ratios.values())
