"""The part of `disk` that has very many pages: a killed shard's return, and its bookkeeping."""

import gc
import os
import random
import signal
import sys
import time
import tracemalloc
from pathlib import Path
from typing import Any

import torch

import kvcluster
from benchmarks.filled_index import random_hashes
from benchmarks.race import BenchmarkError, Figure
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, Shape, model_of
from kvcluster import Cluster, Request, Worker
from kvcluster.index.interface import TierKind
from kvcluster.index.run_table import RunTable
from kvcluster.keys.ranks import SLICE_TAG_BYTES, RankHasher
from kvcluster.keys.runs import block_ids
from kvcluster.store.disk.records import ALIGNMENT, CHECKSUM_BYTES
from kvcluster.store.disk.tier import DiskTier
from kvcluster.store.records import Event, Origin, Stored

_SHAPE = Shape(layers=1, kv_heads=1, head_dim=8)
_PROMPT_BLOCKS = 512
_POOL_PAGES = 1 << 15
_RECORD_PAGES = (256, 16, 4)
_LIMIT_BYTES = 200
_PATIENCE_S = 300


def disk_of(cluster: Cluster) -> Any:
    """Returns the first shard's, as `status` has it."""
    return cluster.status()["shards"][0]["disk"]


def measure(report: Report, folder: Path, num_pages: int) -> None:
    """Fills a slab through saves and kills its shard. While the successor publishes, an engine
    keeps loading the newest prompt. Times count from the successor's first heartbeat."""
    num_prompts = -(-num_pages // _PROMPT_BLOCKS)
    pool = {"size": min(_POOL_PAGES, num_pages // 2) * _SHAPE.page_bytes, "device": "cpu"}
    disk = {"disk_path": folder, "disk_size": (num_pages + 4 * _PROMPT_BLOCKS) * ALIGNMENT}
    config = {"block_size": BLOCK_SIZE, "pool": pool | disk, "timeouts": {"heartbeat_s": 0.25}}
    requests = [
        Request([0] * (_PROMPT_BLOCKS * BLOCK_SIZE + 1), salt=str(n)) for n in range(num_prompts)
    ]
    print(f"writing {num_pages:,} pages, and killing their shard", file=sys.stderr)
    with kvcluster.local(model_of(_SHAPE), config=config) as cluster:
        worker = cluster.attach("engine")
        kv = _fill(cluster, worker, requests, min(_POOL_PAGES, num_pages // 2) // 2)
        [killed] = cluster.status()["shards"]
        os.kill(killed["pid"], signal.SIGKILL)
        deadline = time.monotonic() + _PATIENCE_S
        while [s["pid"] for s in cluster.status()["shards"]] in ([], [killed["pid"]]):
            _wait(deadline, 0.01)
        began_at, hits = time.monotonic(), list[tuple[float, float]]()
        while not (hits and cluster.lookup(requests[0]).tokens == _PROMPT_BLOCKS * BLOCK_SIZE):
            loaded, asked_at = worker.empty_kv(_PROMPT_BLOCKS * BLOCK_SIZE), time.monotonic()
            if worker.load(requests[-1], loaded) == _PROMPT_BLOCKS * BLOCK_SIZE:
                hits.append((asked_at, time.monotonic()))
                if not all(map(torch.equal, loaded[0], kv[0])):
                    raise BenchmarkError("a load gave wrong bytes after the restart")
            _wait(deadline, 0.05)
        ended_at = time.monotonic()
    report.figures["first_hit"] = Figure.of([hits[0][1] - began_at], "s")
    report.figures["republish"] = Figure.of([ended_at - began_at], "s")
    report.figures["load_meanwhile"] = Figure.of([1e3 * (end - at) for at, end in hits], "ms")


def measure_bookkeeping(report: Report, num_pages: int) -> None:
    for count in _RECORD_PAGES:
        figure = Figure.of(bytes_per_page(num_pages, count), "bytes a page")
        report.figures[f"bookkeeping_{count}_pages_a_record"] = figure
    most = max(each.high for name, each in report.figures.items() if "bookkeeping" in name)
    report.ratios["limit_vs_disk_bookkeeping"] = _LIMIT_BYTES / most


def bytes_per_page(num_pages: int, record_pages: int) -> list[float]:
    """The heap of a shard's `DiskTier` and of its publisher's table, after each of two rounds of
    its slab. Prompts have 512 blocks."""
    tracemalloc.start()
    try:
        events, origin, samples = list[Event](), Origin(os.urandom(32)), []
        tier, table = DiskTier(num_pages * ALIGNMENT, time.monotonic, events, None), RunTable()
        tier.end_restoring(0)
        chance, hasher = random.Random(0), RankHasher(bytes(SLICE_TAG_BYTES))
        for _ in range(2):
            for _ in range(num_pages // _PROMPT_BLOCKS):
                keys = hasher.keys(block_ids(random_hashes(chance, _PROMPT_BLOCKS)))
                while keys and (record := tier.reserve(keys[:record_pages], ALIGNMENT, origin)):
                    tier.commit(record, os.urandom(CHECKSUM_BYTES * record.num_pages))
                    tier.let_go([record])
                    del keys[: record.num_pages]
                for event in events:
                    table.note(TierKind.DISK, event.keys, is_stored=isinstance(event, Stored))
                events.clear()
                table.take(b"", _PROMPT_BLOCKS)
            gc.collect()
            samples.append(tracemalloc.get_traced_memory()[0] / tier.use(0).num_pages)
        return samples
    finally:
        tracemalloc.stop()


def _fill(cluster: Cluster, worker: Worker, requests: list[Request], lead_pages: int) -> Any:
    """Saves no further ahead of the disk than `lead_pages`. Returns the KV, which all share."""
    kv, num_written = worker.empty_kv(_PROMPT_BLOCKS * BLOCK_SIZE), 0
    for plane in kv[0]:
        plane.normal_()
    for count, request in enumerate(requests, 1):
        worker.save(request, kv)
        wanted = count * _PROMPT_BLOCKS - (lead_pages if count < len(requests) else 0)
        deadline = time.monotonic() + _PATIENCE_S
        while num_written < wanted and (num_written := disk_of(cluster)["pages"]) < wanted:
            _wait(deadline, 0.02)
    return kv


def _wait(deadline: float, seconds: float) -> None:
    if time.monotonic() > deadline:
        raise BenchmarkError(f"the disk tier made no progress in {_PATIENCE_S} s")
    time.sleep(seconds)
