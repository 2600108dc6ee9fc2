"""Estimates from the index how much of a request is cached, and where."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvcluster.client.search import Findings, Found, search_any_slicing
from kvcluster.client.selection import ALL, Selection
from kvcluster.errors import RequestHashError
from kvcluster.index.directory import Directory
from kvcluster.index.interface import Entry, TierKind
from kvcluster.index.members import Members
from kvcluster.keys.request import Request
from kvcluster.store.hits import needed
from kvcluster.store.profiles import Profile


@dataclass(frozen=True, kw_only=True)
class Holder:
    shard: str
    node: int
    tier: str
    """`gpu`, `host` or `disk`. A block that a shard has in several counts in the fastest."""
    tokens: int
    """How many of the cached tokens it has pages for."""
    workers: tuple[str, ...]
    """Those attached to it that can use these pages."""


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """An estimate that holds nothing: a load may get less."""

    tokens: int = 0
    holders: tuple[Holder, ...] = ()
    """Most tokens first."""
    reason: str | None = None
    """Why there could be no hit, if the request is uncacheable or the index is down."""


def look_up(directory: Directory, request: Request, worker: str | None) -> Lookup:
    """The best hit among the workers' namespaces. Raises `RequestHashError` if none can key it."""
    [found] = look_up_all(directory, [request], worker)
    if isinstance(found, RequestHashError):
        raise found
    return found


def look_up_all(
    directory: Directory,
    requests: Sequence[Request],
    worker: str | None,
    selection: Selection = ALL,
) -> list[Lookup | RequestHashError]:
    members, findings = search_any_slicing(
        directory, requests, lambda each: profiles_of(each, worker, selection)
    )
    if worker is not None and worker not in members.workers:
        return [Lookup(reason=f"no live worker is named {worker!r}")] * len(requests)
    if selection != ALL and not profiles_of(members, worker, selection):
        return [Lookup(reason="no worker or stored page matches the selection")] * len(requests)
    return [_best(members, each) for each in findings]


def profiles_of(members: Members, worker: str | None, selection: Selection = ALL) -> list[Profile]:
    """With no worker that is selected, those of the stored pages, which have no labels."""
    if worker is not None:
        named = members.workers.get(worker)
        return [named.profile] if named and selection.matches(named.profile, named.labels) else []
    if selection == ALL:
        return members.worker_profiles or members.stored_profiles
    live = (w.profile for w in members.workers.values() if selection.matches(w.profile, w.labels))
    stored = [each for each in members.stored_profiles if selection.matches(each, {})]
    return list(dict.fromkeys(live)) or stored


def _best(members: Members, findings: Findings) -> Lookup | RequestHashError:
    hits = [_describe(members, *each) for each in _keyed(findings)]
    errors = [each for each in findings.values() if isinstance(each, RequestHashError)]
    if errors and not hits:
        return errors[0]
    return max(hits, key=lambda each: each.tokens, default=Lookup())


def _keyed(findings: Findings) -> list[tuple[Profile, Found]]:
    return [(profile, each) for profile, each in findings.items() if isinstance(each, Found)]


def _describe(members: Members, profile: Profile, found: Found) -> Lookup:
    block_size, num_blocks = profile.namespace.block_size, found.hit()
    used = {tag: needed(tail, num_blocks) for tag, tail in found.tails.items()}
    edges = {num_blocks, *(each.start for each in used.values())}
    blocks_held: Counter[tuple[bytes, str]] = Counter()
    for blocks, entries in found.runs:
        cuts = sorted({blocks.start, blocks.stop, *filter(blocks.__contains__, edges)})
        for start, end in pairwise(cuts):
            for place in _places([each for each in entries if start in used[each.slice_tag]]):
                blocks_held[place] += end - start
    holders = (
        Holder(
            shard=shard.name,
            node=shard.placement.node,
            tier=tier,
            tokens=count * block_size,
            workers=tuple(dict.fromkeys(r.worker for r in shard.ranks if r.profile == profile)),
        )
        for (incarnation, tier), count in blocks_held.items()
        if (shard := members.shards.get(incarnation))
    )
    ordered = sorted(holders, key=lambda holder: (-holder.tokens, holder.shard))
    return Lookup(tokens=num_blocks * block_size, holders=tuple(ordered))


def _places(entries: Collection[Entry]) -> list[tuple[bytes, str]]:
    """For each shard with some of a block, the slowest tier that a load of it would read."""
    fastest: dict[tuple[bytes, bytes], TierKind] = {}
    for incarnation, tag, tier in entries:
        fastest[incarnation, tag] = min(tier, fastest.get((incarnation, tag), tier))
    slowest: dict[bytes, TierKind] = {}
    for (incarnation, _), tier in fastest.items():
        slowest[incarnation] = max(tier, slowest.get(incarnation, tier))
    return [(incarnation, tier.label) for incarnation, tier in slowest.items()]
