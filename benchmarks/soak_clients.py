"""The soak's engines: processes that look up, prefetch, pin, load, check every byte, and save."""

import contextlib
import ctypes
import logging
import multiprocessing
import random
import threading
import time
import traceback
from dataclasses import dataclass
from typing import Any

import kvcluster
from benchmarks.soak_engine import Engine, Place, Tally, Versions, attach_ranks
from benchmarks.soak_prompts import Prompt
from kvcluster import Cluster, KVClusterError, Worker
from kvcluster.config.schema import Timeouts

THREADS = 2
_THINK_S = 0.03
_INDEX_TRIPS = 6
_MAX_PIN_S = 2.0
_SILENT_MAIL_S = 2.0

# Forked from a server that has imported torch, a killed client's successor starts at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "kvcluster.client.worker"])


def shared_versions() -> Versions:
    versions: Versions = _context.RawValue(Versions)
    return versions


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    redis_url: str
    places: tuple[Place, ...]
    """Each rank's."""
    versions: Versions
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
            ranks = attach_ranks(cluster, job.name, job.places)
            for number, tally in enumerate(tallies):
                traffic = _Traffic(cluster, ranks, job, tally, random.Random(seed + number))
                threading.Thread(target=traffic.run, args=(quiet,), daemon=True).start()
            parent.join()
        time.sleep(0.2)


class _Traffic:
    """One thread's requests."""

    def __init__(
        self, cluster: Cluster, ranks: list[Worker], job: Job, tally: Tally, rng: random.Random
    ) -> None:
        self._cluster = cluster
        self._job = job
        self._tally = tally
        self._rng = rng
        self._engine = Engine(ranks, tally, job.versions, job.timeouts, self._dawdle)

    def run(self, quiet: Any) -> None:
        while not quiet.value:
            try:
                self._serve(Prompt.draw(self._rng, self._job.num_conversations))
            except Exception:  # no fault may reach an engine as one
                self._tally.errors += 1
                traceback.print_exc()
            time.sleep(self._rng.uniform(0, 2 * _THINK_S))

    def _serve(self, prompt: Prompt) -> None:
        cluster, rng, timeouts = self._cluster, self._rng, self._job.timeouts
        lookup_s, by_layer = _INDEX_TRIPS * timeouts.index_s, rng.random() < 0.25
        with self._tally.within(lookup_s):
            if rng.random() < 0.2:  # the load then races it
                cluster.prefetch(prompt.request, self._job.name)
            elif rng.random() < 0.5:
                cluster.route(prompt.request)
            else:
                cluster.lookup(prompt.request)
        if self._engine.load(prompt, by_layer=by_layer) < prompt.num_tokens:
            self._engine.save(prompt, by_layer=by_layer)
        if rng.random() < 0.03:
            with self._tally.within(lookup_s + timeouts.call_s + _SILENT_MAIL_S):
                self._tally.pins += cluster.pin(prompt.request, rng.uniform(0, _MAX_PIN_S)) > 0

    def _dawdle(self) -> None:
        """With a lease held, so that faults often strike in the middle of one."""
        time.sleep(self._rng.uniform(0, _THINK_S))
