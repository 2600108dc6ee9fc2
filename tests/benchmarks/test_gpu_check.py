import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check_runner import ROOT, Runner, Step
from kvcluster.errors import ConfigError, KVClusterError

# Its child has a session of its own, as a local cluster's keeper has.
HANG = """
import subprocess, time
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def step(name, code, limit_s=60, **options):
    return Step(name, [sys.executable, "-S", "-c", code], limit_s, **options)


def report_in(folder):
    report = json.loads((folder / "report.json").read_text())
    return report["passed"], {each["name"]: each for each in report["steps"]}


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command on the given stages."""

    def run(stages, **options):
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(gpu_check, "stages_for", lambda *_: stages)
        gpu_check.command(out=tmp_path, **options)

    return run


def test_it_goes_on_past_steps_that_fail_or_hang(check, tmp_path, capsys):
    stages = [
        [step("fails", "raise SystemExit('broken')"), step("hangs", HANG, limit_s=2)],
        [step("idle", "pass", must_print="work"), Step("absent", [str(tmp_path / "absent")], 60)],
        [step("unwanted", "1 / 0", skip_reason="not here")],
        [step("works", """print('{"ratios": {"ours": 0.5}}')""", prints_json=True)],
    ]
    with pytest.raises(
        KVClusterError, match=r"failed: fails, hangs, (idle|absent), (idle|absent)$"
    ):
        check(stages)

    passed, steps = report_in(tmp_path)
    assert not passed
    assert [each["status"] for each in steps.values()] == [*["failed"] * 4, "skipped", "passed"]
    assert steps["fails"]["log_tail"] == ["broken"]
    assert steps["hangs"]["reason"] == "it was still running after 2 s"
    assert steps["works"]["result"] == {"ratios": {"ours": 0.5}}
    child = int(steps["hangs"]["log_tail"][0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert "| broken" in capsys.readouterr().out


def test_the_whole_checks_limit_ends_a_step_and_fails_those_after_it(tmp_path):
    stages = [[step("hangs", "import time; time.sleep(600)", 600)], [step("late", "pass")]]
    hangs, late = gpu_check.run(stages, "cpu", tmp_path, limit_s=1)
    assert (hangs.status, late.status) == ("failed", "failed")
    assert "no time was left" in late.reason


def test_the_steps_of_a_stage_run_side_by_side(tmp_path):
    meeting = tmp_path / "meeting"
    os.mkfifo(meeting)  # opening it waits for the other end
    steps = [step(mode, f"open({str(meeting)!r}, {mode!r})", 20) for mode in "rw"]
    runner = Runner(tmp_path, time.monotonic() + 60, 2, os.environ)
    assert [each.status for each in runner.side_by_side(steps)] == ["passed", "passed"]


def test_only_picks_steps_and_refuses_a_name_that_picks_none(check, tmp_path):
    stages = [[step("soak", "1 / 0"), step("tests/gpu", "pass")]]
    check(stages, only=["tests"])
    passed, steps = report_in(tmp_path)
    assert (passed, list(steps)) == (True, ["tests/gpu"])
    with pytest.raises(ConfigError, match="no step starts with 'sok'"):
        check(stages, only=["sok"])


def test_tests_that_are_all_skipped_or_deselected_are_no_pass(tmp_path):
    path = tmp_path / "test_nothing.py"
    path.write_text("import pytest\ndef test_it(): pytest.skip()\n")
    steps = [
        replace(gpu_check.pytest_step(str(path), marks), name=marks) for marks in ("gpu", "not gpu")
    ]
    reasons = {each.name: each.reason for each in gpu_check.run([steps], "cpu", tmp_path)}
    assert reasons["gpu"] == "its exit status was 5"
    assert reasons["not gpu"].startswith("its output lacks")


@pytest.mark.slow
def test_it_finds_the_files_in_which_pytest_finds_gpu_tests():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    collected = {line.partition("::")[0] for line in lines if "::" in line}
    assert {*gpu_check.gpu_test_files(), "tests/benchmarks/test_gpu.py"} == collected
