"""What every benchmark returns, and how it is printed."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.race import Figure
from kvcluster.config.sizes import format_size


def this_machine() -> dict[str, object]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": format_size(psutil.virtual_memory().total),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "ray")},
    }


@dataclass
class Report:
    settings: dict[str, object]
    ratios: dict[str, float] = field(default_factory=dict)
    """Ours over the other, so that higher is better."""
    figures: dict[str, Figure] = field(default_factory=dict)
    hardware: dict[str, object] = field(default_factory=this_machine)
    not_measured: dict[str, str] = field(default_factory=dict)
    """The ratios that are left out, and why."""

    def show(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(asdict(self), indent=2))
            return
        figures = Table("figure", "median", "range", "unit", box=None)
        for name, each in self.figures.items():
            figures.add_row(
                name, f"{each.median:.2f}", f"{each.low:.2f} to {each.high:.2f}", each.unit
            )
        ratios = Table("ratio", "higher is better", box=None)
        for name, ratio in self.ratios.items():
            ratios.add_row(name, f"{ratio:.2f}")
        for name, reason in self.not_measured.items():
            ratios.add_row(name, f"not measured: {reason}")
        console = Console(highlight=False, markup=False)
        for facts in (self.hardware, self.settings):
            console.print(", ".join(f"{name}: {value}" for name, value in facts.items()))
        console.print("", figures, "", ratios)
