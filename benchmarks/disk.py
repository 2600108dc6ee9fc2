"""Whole loads from a disk tier, beside LMCache's and the disk's own speed. No page cache helps."""

import contextlib
import sys
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import kvcluster
from benchmarks import disk_contenders, disk_restart, peers
from benchmarks.paged_engine import Engine, Prompt
from benchmarks.peers import LMCACHE
from benchmarks.race import Figure, Rounds, race, rested
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, LLAMA_8B, SMALL, Shape, model_of
from kvcluster import Request
from kvcluster.cli.main import Json
from kvcluster.config.sizes import format_size, parse_size
from kvcluster.errors import ConfigError

_SHAPES = {"": LLAMA_8B, "_64kib": SMALL}
"""By the suffix of their figures."""
_CHUNK_BYTES = peers.LMCACHE_CHUNK_TOKENS // BLOCK_SIZE * LLAMA_8B.page_bytes


def run(folder: Path, num_bytes: int, num_pages: int, rounds: int, with_peers: bool) -> Report:
    if not num_bytes or num_bytes % _CHUNK_BYTES:
        raise ConfigError(f"--size must be a multiple of {format_size(_CHUNK_BYTES)}")
    if not folder.is_dir():
        raise ConfigError(f"--folder: there is no folder {folder}")
    report = Report({"request_bytes": num_bytes, "rounds": rounds, "republished_pages": num_pages})
    why_no_lmcache = LMCACHE.why_unusable() if with_peers else "it takes --peers"

    def best(prefix: str, speeds: dict[str, Figure]) -> float:
        return max(each.median for name, each in speeds.items() if name.startswith(prefix))

    for suffix, shape in _SHAPES.items():
        with tempfile.TemporaryDirectory(prefix="kvcluster-", dir=folder) as scratch:
            seconds = _measure(Path(scratch), shape, num_bytes, rounds, not why_no_lmcache)
        speeds = {
            name: Figure.of([num_bytes / each / 1e9 for each in samples], "GB/s")
            for name, samples in seconds.items()
        }
        report.figures |= {name + suffix: each for name, each in speeds.items()}
        report.ratios[f"disk_vs_raw{suffix}"] = speeds["disk"].median / best("raw", speeds)
        if why_no_lmcache:
            report.not_measured[f"disk_vs_lmcache{suffix}"] = why_no_lmcache
        else:
            report.ratios[f"disk_vs_lmcache{suffix}"] = speeds["disk"].median / best("lm", speeds)
    with tempfile.TemporaryDirectory(prefix="kvcluster-", dir=folder) as scratch:
        disk_restart.measure(report, Path(scratch), num_pages)
    disk_restart.measure_bookkeeping(report, min(num_pages, 1 << 18))
    return report


def _measure(
    folder: Path, shape: Shape, num_bytes: int, rounds: int, with_lmcache: bool
) -> dict[str, list[float]]:
    num_pages = num_bytes // shape.page_bytes
    pool = {"size": num_bytes + 2 * shape.page_bytes, "device": "cpu"}
    config = {
        "block_size": BLOCK_SIZE,
        "pool": pool | {"disk_path": folder / "kvcluster", "disk_size": 3 * num_bytes},
        "cache": {"spill": False, "pull": "always", "eviction": "lru"},
    }
    print(f"measuring {format_size(shape.page_bytes)} pages on disk", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(kvcluster.local(model_of(shape), nodes=2, config=config))
        source, local, far = (
            Engine(cluster.attach(f"engine-{number}", node=node), num_pages, number)
            for number, node in enumerate([0, 0, 1])
        )
        prompt = Prompt(source, num_pages, num_bytes)
        prompt.save_anew()
        while disk_restart.disk_of(cluster)["pages"] < num_pages:
            time.sleep(0.1)
        local.worker.save(Request(prompt.tokens, salt=uuid.uuid4().hex), local.kv)  # evicts it
        while (disk := disk_restart.disk_of(cluster))["pages"] < 2 * num_pages:
            time.sleep(0.1)
        contenders = {
            "disk": prompt.loading(local, "disk"),
            "remote_disk": prompt.loading(far, "tcp"),
            **disk_contenders.raw_reads(Path(disk["path"]) / "slab", num_bytes),
        }
        if with_lmcache:
            contenders |= disk_contenders.lmcache(stack, shape, num_pages, folder)
        cold = {
            name: replace(each, prepare=disk_contenders.then_uncache(each.prepare, folder))
            for name, each in contenders.items()
        }
        return race({name: rested(each) for name, each in cold.items()}, rounds)


def command(
    folder: Annotated[Path, typer.Option(help="On the disk to measure.")] = Path("/var/tmp"),
    size: Annotated[str, typer.Option(help="Bytes in a request.")] = "256MiB",
    pages: Annotated[int, typer.Option(min=4096, help="To republish; 4 KiB each.")] = 1_000_000,
    with_peers: Annotated[
        bool, typer.Option("--peers/--no-peers", help="Run LMCache, if it is installed.")
    ] = True,
    rounds: Rounds = 9,
    as_json: Json = False,
) -> None:
    """Loads from disk beside LMCache and direct reads, and the restart of a large slab."""
    if with_peers:
        peers.go_offline(LMCACHE)
    run(folder.absolute(), parse_size(size), pages, rounds, with_peers).show(as_json)
