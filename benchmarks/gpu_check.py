"""Everything that needs a GPU, within eight minutes. Without one, the same steps on CPU shards."""

import contextlib
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.gpu_check_runner import ROOT, Outcome, Runner, Step
from benchmarks.report import this_machine
from kvcluster.errors import ConfigError, KVClusterError
from kvcluster.memory.gpus import visible_gpus

LIMIT_S = 460
"""Ending the last steps' processes takes a few seconds more."""

_BENCHMARK_S = 240
_SOAK_S = 120
_TEST_S = 240
_SLACK_ON_CPU = 2  # a CI machine may have two cores, and other work
_CORES_PER_STEP = 2
_SHOWN_LINES = 15
# The fixture `farm` has a parameter with the mark.
_HAS_A_GPU_TEST = re.compile(r"mark\.gpu|def test_\w+\([^)]*\bfarm\b")
_BENCHMARKS_TEST = "tests/benchmarks/test_gpu.py"

Stages = Sequence[Sequence[Step]]
"""Stages run one after another, and the steps of one side by side."""


def stages_for(device: str, logs: Path) -> Stages:
    """The benchmark and the soak time things, so each runs alone. They go first, which leaves the
    rest of the time to the many steps that can share it."""
    on_gpu, ours = device == "cuda", [sys.executable, "-m", "benchmarks"]
    benchmark = [*ours, "gpu", "--json", "--rounds=3" if on_gpu else "--cpu"]
    soak = [*ours, "soak", "--json", f"--device={device}", f"--seconds={20 if on_gpu else 5}"]
    paths = gpu_test_files() if on_gpu else ["tests/gpu", "tests/cuda_double"]
    stages = [
        [Step("benchmark", benchmark, _BENCHMARK_S, '"figures": {\n', prints_json=True)],
        [Step("soak", soak, _SOAK_S, prints_json=True)],
        [
            _vllm(device, logs),
            *(pytest_step(path, "gpu" if on_gpu else "not gpu") for path in paths),
        ],
    ]
    return [[replace(s, limit_s=s.limit_s * _slack(device)) for s in stage] for stage in stages]


def _slack(device: str) -> int:
    return 1 if device == "cuda" else _SLACK_ON_CPU


def gpu_test_files() -> list[str]:
    """Those in tests/gpu come first. Asking pytest would import what every other test needs."""
    paths = [
        str(path.relative_to(ROOT))
        for path in ROOT.glob("tests/**/test_*.py")
        if _HAS_A_GPU_TEST.search(path.read_text())
    ]
    others = set(paths) - {_BENCHMARKS_TEST}  # the benchmark is a step already
    return sorted(others, key=lambda path: (not path.startswith("tests/gpu/"), path))


def pytest_step(path: str, marks: str) -> Step:
    # With these, a log that is cut short still says which test hung, and where.
    options = ["-v", "--tb=short", "-rfEs", "-ofaulthandler_timeout=60", "-pno:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "-m", marks, path]
    return Step(path, command, _TEST_S, must_print=r"\d+ passed")


def _vllm(device: str, logs: Path) -> Step:
    python, cpu_build = sys.executable, ROOT / ".venv-vllm/bin/python"
    if not find_spec("vllm"):
        if device == "cuda" or not cpu_build.exists():
            return Step("vllm", [], 0, skip_reason=f"vLLM is not installed for {python}")
        python = str(cpu_build)
    module = ["-m", "benchmarks.gpu_check_vllm", device, str(logs)]
    return Step("vllm", [str(ROOT / "scripts/offline.sh"), python, *module], _TEST_S)


@contextlib.contextmanager
def _environment() -> Iterator[dict[str, str]]:
    """The steps' variables, with which they find this checkout even if it is not installed."""
    with tempfile.TemporaryDirectory(prefix="kvcluster-check-") as links:
        Path(links, "kvcluster_actors").symlink_to(ROOT / "actors")
        variables = {
            "PYTHONPATH": [str(ROOT), links, os.environ.get("PYTHONPATH")],
            # Another environment's Python finds this one's Redis there.
            "PATH": [os.environ.get("PATH"), os.path.dirname(sys.executable)],
        }
        joined = {name: os.pathsep.join(filter(None, each)) for name, each in variables.items()}
        yield {**os.environ, **joined, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}


def run(stages: Stages, device: str, folder: Path, limit_s: float = LIMIT_S) -> list[Outcome]:
    """Writes the report again after each step, so that a check that is stopped leaves one too."""
    began_at, outcomes = time.monotonic(), list[Outcome]()
    names, hardware = [step.name for stage in stages for step in stage], this_machine()

    def write_report() -> None:
        ended = {each.name: each for each in outcomes}
        steps = [
            ended.get(name, Outcome(name, "failed", reason="it never ended")) for name in names
        ]
        report = {
            "passed": all(step.status != "failed" for step in steps),
            "device": device,
            "seconds": round(time.monotonic() - began_at, 1),
            "hardware": hardware,
            "steps": list(map(asdict, steps)),
        }
        (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")

    folder.mkdir(parents=True, exist_ok=True)
    write_report()
    width = max(len(os.sched_getaffinity(0)) // _CORES_PER_STEP, 1)
    with _environment() as env:
        runner = Runner(folder, began_at + limit_s, width, env)
        for stage in stages:
            for outcome in runner.side_by_side(stage):
                outcomes.append(outcome)
                write_report()
                _show(outcome)
    return outcomes


def _show(outcome: Outcome) -> None:
    """Prints a step's ratios or the end of its failed log, as it ends."""
    print(_row(outcome))
    result = outcome.result if isinstance(outcome.result, dict) else {}
    for name, ratio in result.get("ratios", {}).items():
        print(f"    {name:28} {ratio:.3f}")
    if outcome.status == "failed":
        for line in outcome.log_tail[-_SHOWN_LINES:]:
            print(f"    | {line}")
    sys.stdout.flush()


def _row(outcome: Outcome) -> str:
    reason = f": {outcome.reason}" if outcome.reason else ""
    return f"{outcome.status:8}{outcome.seconds:4.0f} s  {outcome.name}{reason}"


def _selected(stages: Stages, prefixes: Sequence[str]) -> Stages:
    names = [step.name for stage in stages for step in stage]
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in names):
            raise ConfigError(
                f"--only: no step starts with {prefix!r}; there are {', '.join(names)}"
            )
    wanted = tuple(prefixes) or ""
    return [[step for step in stage if step.name.startswith(wanted)] for stage in stages]


def command(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="STEP", help="Run only the steps whose names start with this."),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where the report and the logs go.")
    ] = ROOT / "build/gpu-check",
) -> None:
    """The gpu benchmark, a soak, the GPU tests and the vLLM connector, in one report."""
    device, folder, began_at = "cuda" if visible_gpus() else "cpu", out.resolve(), time.monotonic()
    stages = _selected(stages_for(device, folder), only or [])
    if device == "cpu":
        print("There is no GPU, so the steps run on CPU shards, and their speeds mean nothing.")
    # The steps have sessions of their own, so they end only if this process unwinds.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    outcomes = run(stages, device, folder, LIMIT_S * _slack(device))
    print("", *map(_row, outcomes), sep="\n")
    print(f"That took {time.monotonic() - began_at:.0f} s. The report is {folder / 'report.json'}.")
    if failed := [each.name for each in outcomes if each.status == "failed"]:
        raise KVClusterError(f"the check failed: {', '.join(failed)}")
