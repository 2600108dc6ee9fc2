"""Ranks the live workers for a request, from what the index says that each of them holds."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from statistics import geometric_mean

from kvcluster.client.search import Findings, Found, search_any_slicing
from kvcluster.client.selection import Selection
from kvcluster.errors import ConfigError, KVClusterError, RequestHashError
from kvcluster.index.directory import Directory, Members, WorkerRecord
from kvcluster.index.interface import TierKind, disk_of
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.records import RankRecord
from kvcluster.routing.cost import Candidate, Prefix
from kvcluster.routing.pull_cost import MIN_TIMED_BYTES, Missing, PullCost, Puller, pull_cost
from kvcluster.routing.recent import sample_blocks
from kvcluster.routing.router import Router
from kvcluster.routing.speeds import Speeds, levelled
from kvcluster.store.profiles import Profile


@dataclass(frozen=True, kw_only=True)
class Route:
    """One worker, and when the request would reach its first token there. It holds nothing."""

    worker: str
    endpoint: str | None
    labels: Mapping[str, str]
    queued_tokens: int
    """Its load, with the requests that this connection has just routed to it."""
    local_tokens: int
    pulled_tokens: int
    """From other workers' shards, or from any disk."""
    prefill_tokens: int
    """These three add up to the prompt."""
    queue_s: float
    transfer_s: float
    prefill_s: float
    explanation: str
    reason: str | None = None
    """Why the cache played no part, if the request is uncacheable or the index is down."""

    @property
    def ttft_s(self) -> float:
        return self.queue_s + self.transfer_s + self.prefill_s


class Routing:
    def __init__(self, directory: Directory, counters: Counters) -> None:
        self._directory = directory
        self._counters = counters
        self._router = Router(time.monotonic)

    def route(
        self,
        requests: Sequence[Request],
        candidates: Collection[str] | None,
        loads: Mapping[str, int] | None,
        selection: Selection,
    ) -> list[list[Route]]:
        names, queued = _checked_names(candidates), _checked_loads(loads)
        self._counters.add("routes", len(requests))

        def profiles_of(members: Members) -> list[Profile]:
            return list(
                dict.fromkeys(each.profile for each in _eligible(members, names, selection))
            )

        outage = None
        try:
            members, findings = search_any_slicing(self._directory, requests, profiles_of)
        except KVClusterError as error:
            self._counters.add("failed_lookups", len(requests))
            members, outage = self._directory.last_populated(), str(error)
        else:
            if not members.shards:  # as after a flush, until the shards' next heartbeat
                members, outage = self._directory.last_populated(), "the index lists no shard"
        if outage:
            findings = [{} for _ in requests]
        workers = _eligible(members, names, selection)
        speeds = _prefill_speeds(members, workers)
        return [
            self._rank(request, found, members, workers, speeds, queued, outage)
            for request, found in zip(requests, findings, strict=True)
        ]

    def note_load(self, worker: str, queued_tokens: int) -> None:
        """A load that includes what was routed there. It may be gone again by the next `route`."""
        self._router.route(0, [Candidate(name=worker, queued_tokens=queued_tokens)], record=False)

    def _rank(
        self,
        request: Request,
        findings: Findings,
        members: Members,
        workers: list[WorkerRecord],
        speeds: Mapping[str, Speeds],
        loads: Mapping[str, int],
        outage: str | None,
    ) -> list[Route]:
        keyed = {p: each for p, each in findings.items() if isinstance(each, Found)}
        errors = {p: each for p, each in findings.items() if isinstance(each, RequestHashError)}
        if errors and not keyed:
            self._counters.add(f"uncacheable.{next(iter(errors.values())).reason}")
        prefixes = {profile: _prefix(profile, found) for profile, found in keyed.items()}
        hits = {profile: found.hit() for profile, found in keyed.items()}
        candidates = []
        for worker in workers:
            name, profile = worker.name, worker.profile
            each = Candidate(name=name, queued_tokens=loads.get(name), speeds=speeds[name])
            if profile in keyed:
                each = replace(each, prefix=prefixes[profile])
                each = _with_holdings(each, members, worker, keyed[profile], hits[profile])
                if own := keyed[profile].own:  # the worker may be unable to pull the other
                    bare = Candidate(
                        name=name,
                        queued_tokens=each.queued_tokens,
                        speeds=speeds[name],
                        prefix=each.prefix,
                    )
                    with_own = _with_holdings(bare, members, worker, own, own.hit())
                    each = max(with_own, each, key=lambda candidate: candidate.cached_tokens)
            candidates.append(each)
        routes = []
        for estimate in self._router.route(_length(request), candidates):
            worker = members.workers[estimate.name]
            routes.append(
                Route(
                    worker=worker.name,
                    endpoint=worker.endpoint,
                    labels=dict(worker.labels),
                    queued_tokens=estimate.queued_tokens,
                    local_tokens=estimate.local_tokens,
                    pulled_tokens=estimate.pulled_tokens,
                    prefill_tokens=estimate.computed_tokens,
                    queue_s=estimate.queue_s,
                    transfer_s=estimate.transfer_s,
                    prefill_s=estimate.prefill_s,
                    explanation=estimate.explanation,
                    reason=str(errors[worker.profile]) if worker.profile in errors else outage,
                )
            )
        return routes


def _with_holdings(
    candidate: Candidate, members: Members, worker: WorkerRecord, found: Found, hit: int
) -> Candidate:
    own = {shard for shard, _ in worker.ranks}
    home = members.shards[worker.ranks[0][0]]
    if not hit:
        return candidate
    size = worker.profile.namespace.block_size
    local = found.hit(lambda entry: entry.holder in own)
    in_pool = found.hit(lambda entry: entry.holder in own and entry.tier != TierKind.HOST)
    if home.pull == "never":
        hit = found.hit(lambda entry: entry.incarnation in own)
    seconds, num_bytes = _pull_cost(members, worker, found, hit) if hit > local else (0, 0)
    speeds = candidate.speeds
    if num_bytes:
        num_tokens = (hit - local) * size
        is_weighed = home.pull == "auto" and members.prefill_speed(worker.name)
        if not is_weighed or num_bytes < MIN_TIMED_BYTES:
            # The shard will pull at any speed, so the cost model must not expect a prefill.
            seconds = min(seconds, 0.99 * num_tokens / speeds.prefill_tokens_per_s)
        speeds = replace(speeds, link_bytes_per_s=num_bytes / seconds)
        bytes_per_token = num_bytes / num_tokens
    else:
        tags, tails = worker.ranks[0][1].slice_tags, dict(worker.profile.slices)
        growing = (
            p.page_bytes for p in worker.profile.pages if p.tag in tags and tails[p.tag] is None
        )
        bytes_per_token = sum(growing) / size
    return replace(
        candidate,
        cached_tokens=hit * size,
        pool_tokens=in_pool * size,
        host_tokens=(local - in_pool) * size,
        bytes_per_token=bytes_per_token,
        speeds=speeds,
    )


def _pull_cost(members: Members, worker: WorkerRecord, found: Found, hit: int) -> PullCost:
    def loaded_by(rank: RankRecord) -> Collection[bytes]:
        if found.profile == rank.profile:
            return rank.slice_tags
        return [each.tag for each in found.profile.sources_of(rank.profile, rank.slice_tags)]

    own, page_bytes = {shard for shard, _ in worker.ranks}, found.profile.page_bytes
    missing = [
        Missing(tag, len(blocks) * page_bytes[tag], holders)
        for tag in found.tails
        for blocks, entries in found.needs(hit, tag)
        if own.isdisjoint(holders := frozenset(entry.holder for entry in entries))
    ]
    ranks = (
        Puller(loaded_by(rank), members.shards[at].link_speeds, disk_of(at))
        for at, rank in worker.ranks
    )
    return pull_cost(missing, ranks, members.link_names)


def _eligible(
    members: Members, names: frozenset[str] | None, selection: Selection
) -> list[WorkerRecord]:
    """A worker that is still starting is left out. Those on a draining shard count only if there
    is no other."""
    asked = [
        each
        for each in members.workers.values()
        if (names is None or each.name in names)
        and selection.matches(each.profile, each.labels)
        and not each.ranks[0][1].is_starting
    ]
    staying = [w for w in asked if not any(members.shards[s].draining for s, _ in w.ranks)]
    return staying or asked


def _prefill_speeds(members: Members, workers: list[WorkerRecord]) -> dict[str, Speeds]:
    """A worker that has not been timed is taken to be like those that have."""
    known = {each.name: speed for each in workers if (speed := members.prefill_speed(each.name))}
    known = levelled(known)
    usual = geometric_mean(known.values()) if known else Speeds().prefill_tokens_per_s
    return {w.name: Speeds(prefill_tokens_per_s=known.get(w.name, usual)) for w in workers}


def _prefix(profile: Profile, found: Found) -> Prefix:
    blocks, size = sample_blocks(found.hashes.num_loadable_blocks), profile.namespace.block_size
    return list(zip(((block + 1) * size for block in blocks), found.hashes.at(blocks), strict=True))


def _length(request: Request) -> int:
    try:
        return len(request.tokens)
    except (AttributeError, TypeError):  # it is uncacheable, and must still go somewhere
        return 0


def _checked_names(candidates: Collection[str] | None) -> frozenset[str] | None:
    if candidates is None:
        return None
    names = list(candidates) if hasattr(candidates, "__iter__") else [None]
    if isinstance(candidates, str) or not all(isinstance(each, str) for each in names):
        raise ConfigError("candidates must be a list of workers' names")
    return frozenset(map(str, names))


def _checked_loads(loads: Mapping[str, int] | None) -> dict[str, int]:
    if loads is not None and not isinstance(loads, Mapping):
        raise ConfigError("loads must map workers' names to their queued prefill tokens")
    given: dict[str, object] = dict(loads or {})
    checked = {}
    for name, load in given.items():
        if not (isinstance(load, Real) and 0 <= float(load) < math.inf):
            raise ConfigError(f"loads[{name!r}] must be a number of tokens, not {load!r}")
        checked[name] = round(float(load))
    return checked
