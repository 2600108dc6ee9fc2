"""How long a live deployment misses when its Redis Cluster is resharded, or a primary dies."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import kvcluster
from benchmarks.race import BenchmarkError, Figure, Rounds
from benchmarks.redis_servers import FAILURE_TIMEOUT_MS, Clustered, Watched
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, Shape, model_of
from benchmarks.soak_faults import RECOVERY_LIMIT_S, wait_until
from kvcluster import Cluster, Request
from kvcluster.cli.main import Json
from kvcluster.deploy.local import LocalCluster

_TOKENS = 500 * BLOCK_SIZE
_NUM_PROMPTS = 8
_MOVED_KEYS = 32


class Traffic:
    """One engine saves, and another loads on the other node. Every byte is checked."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, model = cluster, model_of(Shape(layers=1, kv_heads=1, head_dim=8))
        self._a, self._b = (
            cluster.attach(name, node=node, model=model) for node, name in enumerate("ab")
        )
        self._earlier = [self._saved() for _ in range(_NUM_PROMPTS)]

    def hits(self) -> bool:
        """True if a new prompt reaches the other node, and all earlier ones are still listed."""
        request, kv = self._saved()
        loaded = self._b.empty_kv(_TOKENS)
        count = self._b.load(request, loaded)
        if not all(
            torch.equal(x[:count], y[:count]) for x, y in zip(loaded[0], kv[0], strict=True)
        ):
            raise AssertionError("a load gave wrong bytes")
        found = self._cluster.lookup_many([each for each, _ in self._earlier])
        return count == _TOKENS and all(each.tokens == _TOKENS for each in found)

    def seconds_until_hits(self) -> float:
        began_at = time.monotonic()
        if not wait_until(self.hits, RECOVERY_LIMIT_S):
            raise BenchmarkError(f"hits did not come back within {RECOVERY_LIMIT_S:g} s")
        return time.monotonic() - began_at

    def _saved(self) -> tuple[Request, Any]:
        request, kv = Request([1] * (_TOKENS + 1), salt=uuid.uuid4().hex), self._a.empty_kv(_TOKENS)
        for plane in kv[0]:
            plane.normal_()
        self._a.save(request, kv)
        return request, kv


def run(rounds: int) -> Report:
    report = Report({"rounds": rounds, "failure_timeout_ms": FAILURE_TIMEOUT_MS})
    samples = defaultdict[tuple[str, str], list[float]](list)
    with contextlib.closing(LocalCluster(2, None, None, dashboard=False)) as ray:
        for kind in ("cluster", "sentinel") * rounds:
            with contextlib.ExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                servers = (
                    Clustered(stack, folder, True) if kind == "cluster" else Watched(stack, folder)
                )
                traffic = Traffic(stack.enter_context(_deployed(ray, servers.url, folder)))
                traffic.seconds_until_hits()
                if isinstance(servers, Clustered):
                    with ThreadPoolExecutor(1) as threads:
                        moving, hits = threads.submit(servers.reshard, _MOVED_KEYS), list[bool]()
                        while not (hits and moving.done()):
                            hits.append(traffic.hits())
                    samples["resharded", "slots"].append(moving.result())
                    samples["hits_while_resharding", "%"].append(100 * sum(hits) / len(hits))
                servers.fail_over()
                samples[f"{kind}_failover", "s"].append(traffic.seconds_until_hits())
    report.figures = {name: Figure.of(each, unit) for (name, unit), each in samples.items()}
    return report


@contextlib.contextmanager
def _deployed(ray: LocalCluster, url: str, folder: Path) -> Iterator[Cluster]:
    def command(*arguments: str) -> None:
        line, env = [sys.executable, "-m", "kvcluster", *arguments], os.environ | ray.ray_variables
        if (done := subprocess.run(line, env=env, capture_output=True, text=True)).returncode:
            raise BenchmarkError(f"kvcluster {arguments[0]} failed: {done.stderr[-1000:]}")

    config = {"redis_url": url, "pool": {"size": "256MiB", "device": "cpu"}}
    (path := folder / "config.json").write_text(json.dumps(config))
    command("up", str(path))
    with kvcluster.connect(redis_url=url) as cluster:
        yield cluster
    command("down")


def command(rounds: Rounds = 3, as_json: Json = False) -> None:
    """Reshards and fails over a real Redis Cluster, and Sentinel, under two Ray nodes."""
    logging.getLogger("kvcluster").setLevel(logging.ERROR)
    run(rounds).show(as_json)
