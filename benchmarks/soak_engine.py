"""The ranks of one of the soak's engines, which check every loaded byte and every deadline."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.soak_prompts import (
    INVALIDATED_SALT,
    LAYERS,
    PAGE_BYTES,
    POOL_PAGES,
    TP,
    Prompt,
    shares_of,
)
from kvcluster import Cluster, Rank, Worker
from kvcluster.client.hit import Hit
from kvcluster.config.schema import Timeouts
from kvcluster.copy.paged import Layers
from kvcluster.routing.speeds import OWN_DISK

_SLACK_S = 1.0  # for the copy itself, and for waiting for a core

Place = tuple[int, int]
"""A node, and a shard within it."""


class Tally(ctypes.Structure):
    """One thread's, in shared memory and without a lock, so that SIGKILL loses nothing."""

    TRAFFIC = ("loads", "hits", "saves", "checked_bytes")
    FAILURES = ("wrong_bytes", "served_after_invalidation", "lost_pins", "overdue_calls", "errors")
    COVERAGE = (
        "hits_on_every_rank",
        "streamed_hits_larger_than_pool",
        "resliced_hits",
        "hits_from_disk",
        "hits_after_restart",
        "pins",
        "pins_kept_through_a_flood",
        "drains",
        "invalidations",
        "hits_after_invalidation",
        "streams_voided_by_invalidation",
        "owners_killed_mid_stream",
        "mid_stream_misses",
        "mid_stream_failovers",
    )
    _fields_ = (
        *((name, ctypes.c_int64) for name in (*TRAFFIC, *FAILURES, *COVERAGE)),
        ("due_at", ctypes.c_double),  # of the call in progress, or 0
        ("excused_until", ctypes.c_double),  # the soak itself has stopped the process
        ("hit_at", ctypes.c_double),
    )

    @contextlib.contextmanager
    def within(self, limit_s: float) -> Iterator[None]:
        """Counts the block as overdue if it takes longer."""
        began_at = time.monotonic()
        self.due_at = began_at + limit_s + _SLACK_S
        try:
            yield
        finally:
            due_at = max(began_at, self.excused_until) + limit_s + _SLACK_S
            self.overdue_calls += time.monotonic() > due_at
            self.due_at = 0.0


class Versions(ctypes.Structure):
    """The KV of one salt changes with each invalidation, so a page that outlives one is caught.

    Engines compute version `newest`. Those before `oldest` have been invalidated.
    """

    _fields_ = (("oldest", ctypes.c_int64), ("newest", ctypes.c_int64))

    def of(self, prompt: Prompt) -> range:
        is_versioned = prompt.request.salt == INVALIDATED_SALT
        return range(self.oldest, self.newest + 1) if is_versioned else range(1)


def attach_ranks(cluster: Cluster, name: str, places: Sequence[Place]) -> list[Worker]:
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(cluster.attach(name, node=node, shard=shard, rank=rank))
            for rank, (node, shard) in zip(Rank(tp=len(places)).all_ranks(), places, strict=True)
        ]
        stack.pop_all()
    return ranks


def is_resliced(hit: Hit) -> bool:
    return hit._load.held.source is not None


def remote_bytes(hit: Hit) -> int:
    return sum(n for source, n in hit.pulled_bytes.items() if source not in ("host", OWN_DISK))


def is_in_own_memory(hit: Hit) -> bool:
    return not any(n for source, n in hit.pulled_bytes.items() if source != "host")


@dataclass(frozen=True)
class Engine:
    ranks: list[Worker]
    tally: Tally
    versions: Versions
    timeouts: Timeouts
    dawdle: Callable[[], None] = lambda: None
    """It is called with a lease held."""

    def load(self, prompt: Prompt, *, by_layer: bool = False) -> int:
        """Returns the shortest of the ranks' hits."""
        lengths = []
        for rank in range(len(self.ranks)):
            with self.hold(prompt, rank) as hit:
                self.dawdle()
                lengths.append(self.read(prompt, rank, hit, by_layer=by_layer))
        self.tally.hits_on_every_rank += min(lengths) > 0
        return min(lengths)

    @contextlib.contextmanager
    def hold(self, prompt: Prompt, rank: int) -> Iterator[Hit]:
        with contextlib.ExitStack() as stack:
            with self.tally.within(self.timeouts.pull_s + self.timeouts.call_s):
                hit = stack.enter_context(self.ranks[rank].hold(prompt.request))
            self.tally.loads += 1
            yield hit

    def read(self, prompt: Prompt, rank: int, hit: Hit, *, by_layer: bool = False) -> int:
        tally, kv = self.tally, self.ranks[rank].empty_kv(prompt.num_tokens)
        # An invalidation that returned since the hold must have voided the hit.
        oldest = self.versions.of(prompt).start
        # A range that never comes, the answer that says so, and the release.
        with tally.within(self.timeouts.pull_s + 2 * self.timeouts.call_s):
            if by_layer:
                load = hit.read_layers(kv)
                num_tokens = load.tokens if load.wait(LAYERS - 1) else 0
            else:
                num_tokens = hit.read(kv)
        if num_tokens:
            versions = range(oldest, self.versions.of(prompt).stop)
            for share, tensors in self._shares(kv, rank).items():
                checked = prompt.check(tensors, share, num_tokens, versions)
                tally.checked_bytes += checked.num_bytes
                tally.wrong_bytes += checked.wrong_bytes
                tally.served_after_invalidation += checked.stale_bytes > 0
            tally.resliced_hits += is_resliced(hit)
            tally.hits_from_disk += hit.pulled_bytes.get(OWN_DISK, 0) > 0
            tally.hits += 1
            tally.hits_after_invalidation += oldest > 0
            tally.streamed_hits_larger_than_pool += remote_bytes(hit) > POOL_PAGES * PAGE_BYTES
            tally.hit_at = time.monotonic()
        return num_tokens

    def save(self, prompt: Prompt, *, by_layer: bool = False) -> int:
        """Returns the length that every rank has stored."""
        since = time.monotonic()  # before the version is read, so that its invalidation is later
        version, lengths = self.versions.of(prompt)[-1], []
        for rank, worker in enumerate(self.ranks):
            kv = worker.empty_kv(prompt.num_tokens)
            for share, tensors in self._shares(kv, rank).items():
                prompt.fill(tensors, share, version)
            request, tokens = prompt.request, prompt.num_tokens
            with self.tally.within(2 * self.timeouts.call_s):
                if by_layer:
                    with worker.save_layers(request, tokens=tokens, since=since) as saving:
                        for layer, tensors in enumerate(kv):
                            self.dawdle()
                            saving.write(layer, tuple(tensors))
                    lengths.append(saving.tokens)
                else:
                    lengths.append(worker.save(request, kv, tokens=tokens, since=since))
            self.tally.saves += 1
        return min(lengths)

    def _shares(self, kv: Layers, rank: int) -> dict[int, Layers]:
        """Returns what this rank holds, by the rank that would hold it at `TP`."""
        return {rank: kv} if len(self.ranks) == TP else dict(enumerate(shares_of(kv)))
