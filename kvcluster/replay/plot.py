"""Hit rate against capacity, as a picture."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from kvcluster.errors import ConfigError

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Raises now what would otherwise come after minutes of replays."""
    if find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install 'kvcluster[plot]'")
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot must end in {', '.join(_FORMATS)}, and is {str(path)!r}")
    if not path.parent.is_dir() or path.is_dir():
        raise ConfigError(f"--plot: {path} is not a file in an existing folder")


def plot(
    path: Path,
    title: str,
    capacities: Mapping[int, str],
    hit_rates: Mapping[str, Sequence[float]],
    ceiling: float,
    *,
    is_stacked: bool,
) -> None:
    """`capacities` are tokens, each with its label. `hit_rates` has a line's points by its name.

    If it `is_stacked`, each line has one more tier than the line before, and its gain is shaded.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7.5, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    below: Sequence[float] = [0.0] * len(capacities)
    for (name, rates), marker in zip(hit_rates.items(), "osvPD^", strict=False):
        (line,) = axes.plot(list(capacities), rates, marker=marker, label=name)
        if is_stacked:
            axes.fill_between(list(capacities), below, rates, color=line.get_color(), alpha=0.15)
            below = rates
    axes.axhline(ceiling, color="grey", linestyle="--", label="Unlimited memory")
    axes.set_xscale("log")
    axes.set_xticks(list(capacities), list(capacities.values()), fontsize="small")
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Capacity of each worker, in tokens", ylabel="Input tokens served from cache")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
