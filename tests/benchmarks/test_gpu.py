import contextlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import gpu, gpu_parts
from benchmarks.race import BenchmarkError, Figure


def test_without_a_gpu_every_ratio_is_not_measured(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "has_gpu", lambda: False)
    gpu.command(as_json=True)
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert (report["ratios"], set(report["not_measured"])) == ({}, set(gpu.RATIOS))
    assert "needs a GPU" in printed.err


def test_the_parts_after_a_failed_one_are_still_reported(monkeypatch, capsys):
    def fail(*_):
        raise BenchmarkError("a wrong byte")

    figures = {"long": Figure.of([3], "GB/s"), "long_pinned": Figure.of([4], "GB/s")}
    neighbour = contextlib.nullcontext(SimpleNamespace(call=lambda method: 1.0))
    monkeypatch.setattr(gpu, "Apart", lambda *_: neighbour)
    for part in ("pool_loads", "pool_pulls", "host_tier"):
        monkeypatch.setattr(gpu_parts, part, fail)
    monkeypatch.setattr(gpu_parts, "long_prompt", lambda plan: figures)
    with pytest.raises(BenchmarkError, match="from the pool failed: a wrong byte"):
        gpu.command(on_cpu=True, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["ratios"] == {"long_vs_pinned": 0.75}
    assert set(report["not_measured"]) == set(gpu.RATIOS) - {"long_vs_pinned"}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_step_runs_and_verifies_its_bytes(device):
    report = gpu.run(replace(gpu.ON_CPU, device=device))
    assert (set(report.ratios), report.not_measured) == (set(gpu.RATIOS), {})
    assert all(ratio > 0 for ratio in report.ratios.values())
