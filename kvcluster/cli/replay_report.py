"""Shows a replay's report as text, and as a plot."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from kvcluster.config.sizes import format_size
from kvcluster.replay.plot import plot
from kvcluster.replay.setup import Setup
from kvcluster.routing.speeds import should_pull

_BASELINES = {
    "pooled_lru_hit_rate": "One pooled LRU",
    "pooled_arc_hit_rate": "One pooled ARC",
    "pooled_s3_fifo_hit_rate": "One pooled S3-FIFO",
    "private_lru_hit_rate": "Private LRUs, prefix-aware routing",
    "private_lru_round_robin_hit_rate": "Private LRUs, round robin",
}
_FEWER_TIERS = {"pool_only_hit_rate": "Pool alone", "pool_and_host_hit_rate": "Pool and host"}


def draw(path: Path, title: str, report: dict[str, Any]) -> None:
    """With lower tiers, the lines are what each adds. Otherwise they are the other caches."""
    points, tiers = report["curve"], _tiers(report)
    lines = {"hit_rate": "kvcluster"} | _BASELINES
    if tiers:
        everything = f"{', '.join(tiers[:-1])} and {tiers[-1]}".capitalize()
        lines = _fewer_tiers(report) | {"hit_rate": everything}
    plot(
        path,
        title,
        {point["capacity_tokens"]: _heading(point) for point in points},
        {name: [point[field] for point in points] for field, name in lines.items()},
        report["ceiling"],
        is_stacked=bool(tiers),
    )


def show(report: dict[str, Any], setup: Setup, duration_s: float) -> None:
    total = report["input_tokens"]
    print(
        f"{report['requests']:,} requests with {total:,} input tokens, on {setup.workers} workers "
        f"of {_pool_label(report, ' ')} tokens"
    )
    if setup.has_lower_tiers:
        print(f"The others are as large as all of a worker's tiers: {setup.total_tokens:,} tokens.")
    print(f"Routing: {setup.routing}. Eviction: {setup.eviction}.\n")
    Console(highlight=False, width=160).print(_table(report))
    print(
        f"\nThe busiest worker computes {report['max_load_ratio']:.2f} times the mean. Shards pull "
        f"{report['pulled_tokens'] / total:.1%} of the tokens, "
        f"and spill {report['spilled_tokens'] / total:.1%}."
    )
    if not should_pull(1, setup.bytes_per_token, setup.speeds):
        print("At these speeds, computing a prefix is faster than pulling it.")
    if setup.disk_tokens:
        _show_disk(report["disk_written_tokens"] / setup.workers, setup, duration_s)


def _table(report: dict[str, Any]) -> Table:
    points = report["curve"] or [report]
    table = Table("Hit rate", box=None, pad_edge=False)
    for point in points:
        table.add_column(_heading(point), justify="right")
    table.add_row("kvcluster", *(f"{point['hit_rate']:.1%}" for point in points))
    for tier in _tiers(report):
        rates = (point["hit_rate_by_tier"][tier] for point in points)
        table.add_row(f"  from {tier}", *(f"{rate:.1%}" for rate in rates))
    for field, name in (_fewer_tiers(report) | _BASELINES).items():
        table.add_row(name, *(f"{point[field]:.1%}" for point in points))
    table.add_row("Unlimited memory", *[f"{report['ceiling']:.1%}"] * len(points))
    return table


def _show_disk(written_tokens: float, setup: Setup, duration_s: float) -> None:
    """`written_tokens` is the mean over the workers."""
    num_bytes = written_tokens * setup.bytes_per_token
    rate = f", at {format_size(num_bytes / duration_s)}/s" if duration_s else ""
    print(
        f"A shard writes {format_size(num_bytes)} to its disk{rate}. "
        f"That is {written_tokens / setup.disk_tokens:.2f} times the disk's size."
    )
    computed_bytes_per_s = setup.speeds.prefill_tokens_per_s * setup.bytes_per_token
    if setup.peer_disk_bytes_per_s <= computed_bytes_per_s:
        whose = "any" if setup.disk_bytes_per_s <= computed_bytes_per_s else "a peer's"
        print(
            f"At these speeds, computing a prefix is faster than reading it from {whose} disk. "
            "See --prefill-speed and --disk-speed."
        )


def _tiers(point: dict[str, Any]) -> list[str]:
    """Returns the names of its tiers, or none if it has only a pool."""
    lower = [tier for tier in ("host", "disk") if point.get(f"{tier}_tokens")]
    return ["pool", *lower] if lower else []


def _fewer_tiers(report: dict[str, Any]) -> dict[str, str]:
    return {field: name for field, name in _FEWER_TIERS.items() if field in report}


def _heading(point: dict[str, Any]) -> str:
    lower = (f"{tier} {point[f'{tier}_tokens']:,}" for tier in _tiers(point)[1:])
    return "\n".join([_pool_label(point, "\n"), *lower])


def _pool_label(point: dict[str, Any], separator: str) -> str:
    size = point["capacity_bytes"]
    return f"{point['capacity_tokens']:,}" + (f"{separator}({format_size(size)})" if size else "")
