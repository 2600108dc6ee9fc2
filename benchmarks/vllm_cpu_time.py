"""The CPU time that a connector adds to a server.

The model's own arithmetic varies from run to run by more than any connector costs, so this leaves
it out: the engine's main threads count only while they are inside the connector.
"""

import contextlib
import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import psutil

from benchmarks.race import Contender, Figure
from benchmarks.report import Report
from benchmarks.vllm_hooks import seconds_in_hooks
from benchmarks.vllm_systems import System


@dataclass(frozen=True)
class CpuSeconds:
    elapsed: float
    """On the wall clock."""
    main_threads: float
    """Those of the server's processes, which schedule and compute."""
    hooks: float
    """The part of `main_threads` that is inside the connector."""
    other_threads: float
    """The server's other threads, which include vLLM's own."""
    store: float
    """The connector's processes, without Ray's daemons."""
    daemons: float

    @classmethod
    def used_by(cls, system: System) -> "CpuSeconds":
        server, daemons = system.server.processes(), system.daemons()
        main_threads = sum(map(_main_thread_seconds, server))
        return cls(
            elapsed=time.monotonic(),
            main_threads=main_threads,
            hooks=seconds_in_hooks(system.hook_times),
            other_threads=_seconds(server) - main_threads,
            store=_seconds(set(system.others()) - set(daemons)),
            daemons=_seconds(daemons),
        )

    def __sub__(self, earlier: "CpuSeconds") -> "CpuSeconds":
        return CpuSeconds(**{part: now - vars(earlier)[part] for part, now in vars(self).items()})


def while_idle(systems: Mapping[str, System], seconds: float) -> dict[str, CpuSeconds]:
    before = {name: CpuSeconds.used_by(each) for name, each in systems.items()}
    time.sleep(seconds)
    return {name: CpuSeconds.used_by(each) - before[name] for name, each in systems.items()}


def metered(contender: Contender, system: System, samples: list[CpuSeconds]) -> Contender:
    """Adds a sample for each run. It goes on until the server is quiet, so it covers late saves."""
    before: list[CpuSeconds] = []

    def prepare() -> None:
        contender.prepare()
        before.append(CpuSeconds.used_by(system))

    def is_correct() -> bool:
        result = contender.is_correct()
        samples.append(CpuSeconds.used_by(system) - before.pop())
        return result

    return Contender(contender.run, prepare, is_correct)


def report_cpu_time(
    report: Report,
    samples: Mapping[str, list[CpuSeconds]],
    idle: Mapping[str, CpuSeconds],
    batch: int,
) -> None:
    """Each figure is for one request. `samples` has a server with no connector, as `none`."""

    def added(name: str, run: CpuSeconds, part: str) -> float:
        """What the run took beyond the time that this part takes anyway."""
        return float(vars(run)[part] - vars(idle[name])[part] / idle[name].elapsed * run.elapsed)

    vllms_own = statistics.median(added("none", run, "other_threads") for run in samples["none"])
    vllms_whole = statistics.median(run.other_threads for run in samples["none"])
    for name, runs in samples.items():
        rest = idle[name]
        cores = (rest.main_threads + rest.other_threads + rest.store + rest.daemons) / rest.elapsed
        report.figures[f"idle_{name}"] = Figure.of([cores], "cores")
        if name == "none":
            continue
        parts = {
            "hooks": [run.hooks for run in runs],
            "threads": [added(name, run, "other_threads") - vllms_own for run in runs],
            "store": [added(name, run, "store") for run in runs],
        }
        parts["added"] = [sum(each) for each in zip(*parts.values(), strict=True)]
        parts["all"] = [r.hooks + r.other_threads - vllms_whole + r.store + r.daemons for r in runs]
        for part, seconds in parts.items():
            in_ms = [1e3 * each / batch for each in seconds]
            report.figures[f"cpu_{part}_{name}"] = Figure.of(in_ms, "ms")
        shares = [100 * run.hooks / run.main_threads for run in runs]
        report.figures[f"hook_share_{name}"] = Figure.of(shares, "%")
    for part, name in product(("added", "all"), sorted(samples.keys() - {"none", "kvcluster"})):
        theirs, ours = (report.figures[f"cpu_{part}_{each}"].median for each in (name, "kvcluster"))
        report.ratios[f"cpu_{part}_vs_{name}"] = theirs / ours


def _seconds(processes: Iterable[psutil.Process]) -> float:
    """Reads each process's CPU clock, since /proc counts only in steps of 10 ms."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(OSError):
            total += time.clock_gettime((~process.pid << 3) | 2)  # as clock_getcpuclockid makes it
    return total


def _main_thread_seconds(process: psutil.Process) -> float:
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9
