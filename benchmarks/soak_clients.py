"""The soak's engines: processes that look up, prefetch, load, check every byte, and save."""

import contextlib
import ctypes
import logging
import multiprocessing
import random
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import kvcluster
from benchmarks.soak_prompts import KV, LAYERS, Prompt, as_kv
from kvcluster import Cluster, KVClusterError, Worker
from kvcluster.config.schema import Timeouts

THREADS = 2
_THINK_S = 0.03
_SLACK_S = 1.0  # for the copy itself, and for waiting for a core
_INDEX_TRIPS = 6

# Forked from a server that has imported torch, a killed client's successor starts at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "kvcluster.client.worker"])


class Tally(ctypes.Structure):
    """One thread's, in shared memory and without a lock, so that SIGKILL loses nothing."""

    COUNTS = ("loads", "hits", "saves", "checked_bytes", "wrong_bytes", "overdue_calls", "errors")
    _fields_ = (
        *((name, ctypes.c_int64) for name in COUNTS),
        ("due_at", ctypes.c_double),  # of the call in progress, or 0
        ("excused_until", ctypes.c_double),  # the soak itself has stopped the process
        ("hit_at", ctypes.c_double),
    )


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    redis_url: str
    node: int
    shard: int
    num_conversations: int
    timeouts: Timeouts


class Client:
    def __init__(self, job: Job, seed: int) -> None:
        self.tallies: Any = _context.RawArray(Tally, THREADS)
        self._quiet = _context.RawValue(ctypes.c_bool)
        self._job = job
        self._rng = random.Random(seed)
        self.start()

    def start(self) -> None:
        arguments = (self._job, self._rng.getrandbits(32), self.tallies, self._quiet)
        self.process = _context.Process(target=_run, args=arguments, daemon=True)
        self.process.start()

    def kill(self) -> None:
        """A call that is already overdue still counts, and so does having died unasked."""
        self.tallies[0].errors += not self.process.is_alive()
        killed_at = time.monotonic()
        self.process.kill()
        self.process.join()
        for tally in self.tallies:
            tally.overdue_calls += 0 < tally.due_at < killed_at
            tally.due_at = 0

    def excuse(self, until: float) -> None:
        for tally in self.tallies:
            tally.excused_until = until

    def quieten(self) -> None:
        """It stays attached, since its exit would free any lease that it has leaked."""
        self._quiet.value = True

    def is_in_a_call(self) -> bool:
        return any(tally.due_at for tally in self.tallies)

    def has_hit_since(self, moment: float) -> bool:
        return any(tally.hit_at > moment for tally in self.tallies)


def _run(job: Job, seed: int, tallies: Any, quiet: Any) -> None:
    logging.disable(logging.WARNING)  # outages are the point here
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive():
        with contextlib.suppress(KVClusterError):
            cluster = kvcluster.connect(redis_url=job.redis_url)
            worker = cluster.attach(job.name, node=job.node, shard=job.shard)
            for number, tally in enumerate(tallies):
                engine = _Engine(cluster, worker, job, tally, random.Random(seed + number))
                threading.Thread(target=engine.run, args=(quiet,), daemon=True).start()
            parent.join()
        time.sleep(0.2)


@dataclass(frozen=True)
class _Engine:
    cluster: Cluster
    worker: Worker
    job: Job
    tally: Tally
    rng: random.Random

    def run(self, quiet: Any) -> None:
        while not quiet.value:
            try:
                self._serve(Prompt.draw(self.rng, self.job.num_conversations))
            except Exception:  # no fault may reach an engine as one
                self.tally.errors += 1
                traceback.print_exc()
            time.sleep(self.rng.uniform(0, 2 * _THINK_S))

    def _serve(self, prompt: Prompt) -> None:
        timeouts, tally, by_layer = self.job.timeouts, self.tally, self.rng.random() < 0.25
        with self._within(_INDEX_TRIPS * timeouts.index_s):
            if self.rng.random() < 0.2:  # the load then races it
                self.cluster.prefetch(prompt.request, self.job.name)
            elif self.rng.random() < 0.5:
                self.cluster.route(prompt.request)
            else:
                self.cluster.lookup(prompt.request)
        loaded = np.zeros_like(prompt.content)
        # Hold, then a validation that fails, then the release.
        with self._within(timeouts.pull_s + 3 * timeouts.call_s):
            num_tokens = self._load(prompt, as_kv(loaded), by_layer)
        tally.loads += 1
        if num_tokens:
            tally.wrong_bytes += prompt.wrong_bytes(loaded, num_tokens)
            tally.checked_bytes += loaded[:, :, :num_tokens].size
            tally.hits += 1
            tally.hit_at = time.monotonic()
        if num_tokens < prompt.num_tokens:
            with self._within(2 * timeouts.call_s):
                self._save(prompt, by_layer)
            tally.saves += 1

    def _load(self, prompt: Prompt, kv: KV, by_layer: bool) -> int:
        with self.worker.hold(prompt.request) as hit:
            self._dawdle()
            if not by_layer:
                return hit.read(kv)
            load = hit.read_layers(kv)
            return load.tokens if load.wait(LAYERS - 1) else 0

    def _save(self, prompt: Prompt, by_layer: bool) -> None:
        if not by_layer:
            self.worker.save(prompt.request, prompt.kv())
            return
        with self.worker.save_layers(prompt.request) as saving:
            for layer, tensors in enumerate(prompt.kv()):
                self._dawdle()
                saving.write(layer, tensors)

    def _dawdle(self) -> None:
        """With a lease held, so that faults often strike in the middle of one."""
        time.sleep(self.rng.uniform(0, _THINK_S))

    @contextlib.contextmanager
    def _within(self, limit_s: float) -> Iterator[None]:
        tally, began_at = self.tally, time.monotonic()
        tally.due_at = began_at + limit_s + _SLACK_S
        try:
            yield
        finally:
            due_at = max(began_at, tally.excused_until) + limit_s + _SLACK_S
            tally.overdue_calls += time.monotonic() > due_at
            tally.due_at = 0
