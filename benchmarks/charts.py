"""The charts of docs/performance.md, drawn from the benchmarks' JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from matplotlib import rc_context
from matplotlib.figure import Figure as Canvas

from kvcluster.errors import ConfigError, one_line

_OURS, _PEER, _PLAIN = "#1f6fb2", "#d9822b", "#9aa3ab"


@dataclass(frozen=True)
class Panel:
    title: str
    bars: Mapping[str, str]
    """Labels, each with a pattern for figures. Of a peer's several modes, the best is drawn."""


def _transfer(title: str, end: str) -> Panel:
    bars = {
        "memcpy, one thread": "memcpy",
        "memcpy, as many as ours": "memcpy_threaded",
        "kvcluster: save": "save",
        "kvcluster: local load": "local",
        "LMCache: local load": "lmcache_[a-z]+_driven",
        "kvcluster: same node": "same_node",
        "raw TCP": "tcp",
        "kvcluster: other node": "remote",
        "Mooncake: other node": "mooncake_[a-z]+",
    }
    return Panel(f"{title}; higher is better", {label: name + end for label, name in bars.items()})


def _lookup(title: str, end: str) -> Panel:
    bars = {
        "kvcluster": "lookup",
        "kvcluster, 10 times the index": "lookup_10x",
        "Mooncake": "mooncake",
        "a Redis read a block": "pipeline",
    }
    return Panel(f"{title}; lower is better", {label: name + end for label, name in bars.items()})


def _connectors(prefix: str) -> dict[str, str]:
    return {name: f"{prefix}_{name.lower()}" for name in ("kvcluster", "Mooncake", "LMCache")}


CHARTS = {
    "transfer": [_transfer("2 MiB pages", ""), _transfer("64 KiB pages", "_64kib")],
    "lookup": [_lookup("Whole hit", "_whole"), _lookup("Partial hit", "_partial")],
    "vllm": [
        Panel(
            "First token on a hit; lower is better",
            {"vLLM's own cache": "hit_own_cache", **_connectors("hit")},
        ),
        Panel(
            "CPU time during a request with no reuse; lower is better",
            _connectors("cpu_all"),
        ),
    ],
}


def draw(report: Mapping[str, Any], panels: Sequence[Panel]) -> Canvas:
    height = 1.1 + 0.34 * max(len(panel.bars) for panel in panels)
    canvas = Canvas(figsize=(10, height), layout="constrained")
    for axes, panel in zip(canvas.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for row, (label, pattern) in enumerate(panel.bars.items()):
            found = [v for name, v in report["figures"].items() if re.fullmatch(pattern, name)]
            text, end = "not measured", 0.0
            if figure := max(found, key=lambda each: each["median"], default=None):
                median, end = figure["median"], figure["high"]
                spread = [[median - figure["low"]], [end - median]]
                axes.barh(row, median, xerr=spread, color=_colour(label), error_kw={"lw": 0.8})
                axes.set_xlabel(f"{figure['unit']}: median and range")
                text = f"{median:,.0f}" if median >= 100 else f"{median:.2f}"
            axes.annotate(text, (end, row), (4, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(panel.bars)), list(panel.bars))
        axes.set_ylim(len(panel.bars) - 0.4, -0.6)
        axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
        axes.set_title(panel.title, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    return canvas


def _colour(label: str) -> str:
    if label.startswith("kvcluster"):
        return _OURS
    return _PEER if label.startswith(("Mooncake", "LMCache")) else _PLAIN


def command(
    results: Annotated[Path, typer.Argument(help="A folder of NAME.json, as make bench writes.")],
) -> None:
    """Prints each report's ratios, and draws NAME.svg beside those that have a chart."""
    paths = sorted(results.glob("*.json"))
    if not paths:
        raise ConfigError(f"{results} has no NAME.json; make bench writes them")
    for path in paths:
        try:
            report = json.loads(path.read_text())
            rows = {name: f"{ratio:.2f}" for name, ratio in report["ratios"].items()}
            rows |= {name: f"not measured: {why}" for name, why in report["not_measured"].items()}
            canvas = draw(report, CHARTS[path.stem]) if path.stem in CHARTS else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(f"{path} is not a benchmark's report: {one_line(error)}") from None
        for name, text in rows.items():
            print(f"{path.stem:12} {name:36} {text}")
        if canvas:
            # The same figures then give the same file.
            with rc_context({"svg.hashsalt": "kvcluster", "svg.fonttype": "none"}):
                canvas.savefig(path.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
