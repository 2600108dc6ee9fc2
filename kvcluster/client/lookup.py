"""Estimates from the index how much of a request is cached, and where."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from kvcluster.errors import RequestHashError
from kvcluster.index.directory import Directory, Members
from kvcluster.index.interface import Entry, Tier
from kvcluster.index.records import Profile
from kvcluster.keys.hasher import BlockHasher, BlockHashes
from kvcluster.keys.request import Request
from kvcluster.store.hits import longest_hit, needed

_COARSE_PROBES = 32
hasher_for = lru_cache(maxsize=64)(BlockHasher)


@dataclass(frozen=True, kw_only=True)
class Holder:
    shard: str
    node: int
    tier: str
    """`gpu` or `host`. A block that a shard has in both counts only as `gpu`."""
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
    members = directory.members()
    for _ in range(2):
        profiles = _profiles(members, worker)
        found, errors = [], []
        for profile in profiles:
            try:
                found.append(_look_up_in(directory, profile, request))
            except RequestHashError as error:
                errors.append(error)
        # Each probe brings the registry up to date, and may show another namespace.
        members = directory.members() if found else directory.probe([])[0]
        if _profiles(members, worker) == profiles:
            break
    if errors and not found:
        raise errors[0]
    if worker is not None and worker not in members.workers:
        return Lookup(reason=f"no live worker is named {worker!r}")
    return max(found, key=lambda each: each.tokens, default=Lookup())


def _profiles(members: Members, worker: str | None) -> list[Profile]:
    if worker is None:
        return members.worker_profiles or members.stored_profiles
    return [members.workers[worker].profile] if worker in members.workers else []


def _look_up_in(directory: Directory, profile: Profile, request: Request) -> Lookup:
    hashes = hasher_for(profile.namespace).hash(request)
    block_size = profile.namespace.block_size
    members, num_blocks, runs = _find(directory, hashes, dict(profile.slices))
    blocks_held: Counter[tuple[bytes, str]] = Counter()
    for entries, length in runs:
        for place in _places(entries):
            blocks_held[place] += length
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
    fastest: dict[tuple[bytes, bytes], Tier] = {}
    for incarnation, tag, tier in entries:
        fastest[incarnation, tag] = min(tier, fastest.get((incarnation, tag), tier))
    slowest: dict[bytes, Tier] = {}
    for (incarnation, _), tier in fastest.items():
        slowest[incarnation] = max(tier, slowest.get(incarnation, tier))
    return [(incarnation, tier.label) for incarnation, tier in slowest.items()]


def _find(
    directory: Directory, hashes: BlockHashes, tails: dict[bytes, int | None]
) -> tuple[Members, int, list[tuple[Collection[Entry], int]]]:
    """The hit in blocks, and its entries by runs of blocks, each with its length."""
    whole = frozenset(tag for tag, tail in tails.items() if tail is None)
    limit = hashes.num_loadable_blocks
    if whole:
        members, sampled = _sample(directory, hashes, whole)
        ends = [0, *(end for _, end in sampled)]
        limit = ends[-1]
        if len(whole) == len(tails) or not limit:
            return (
                members,
                limit,
                [
                    (entries, end - start)
                    for (entries, end), start in zip(sampled, ends, strict=False)
                ],
            )
    # A window's tail or a state may lie at any block, so sampling cannot find it.
    members, listed = directory.probe(hashes.first(limit))
    tags_of = {entries: {entry.slice_tag for entry in entries} for entries in set(listed)}
    present = [tags_of[entries] for entries in listed]
    num_blocks = longest_hit(
        [[tag in tags for tags in present] for tag in tails], list(tails.values()), limit
    )
    used = {tag: needed(tail, num_blocks) for tag, tail in tails.items()}
    runs = (
        [entry for entry in listed[block] if block in used.get(entry.slice_tag, ())]
        for block in range(num_blocks)
    )
    return members, num_blocks, [(entries, 1) for entries in runs]


def _sample(
    directory: Directory, hashes: BlockHashes, tags: frozenset[bytes]
) -> tuple[Members, list[tuple[frozenset[Entry], int]]]:
    """The hit as runs of blocks: each run's entries, and the block after it.

    It takes two probes at most. The first spreads over the prompt. The second asks for every
    block between two neighbours whose answers differ; between others, it assumes no gap.
    """
    answers: dict[int, frozenset[Entry]] = {}

    def probe(blocks: list[int]) -> Members:
        members, listed = directory.probe(hashes.at(blocks))
        usable = {entries: _usable(entries, tags) for entries in set(listed)}
        answers.update(zip(blocks, map(usable.__getitem__, listed), strict=True))
        return members

    num_blocks = hashes.num_loadable_blocks
    stride = 1 if num_blocks <= 2 * _COARSE_PROBES else num_blocks // _COARSE_PROBES + 1
    coarse = [*range(0, num_blocks - 1, stride), num_blocks - 1] if num_blocks else []
    members = probe(coarse)
    fine: list[int] = []
    for start, end in pairwise(coarse):
        if not answers[start]:
            break
        if answers[start] != answers[end]:
            fine += range(start + 1, end)
    if fine:
        members = probe(fine)
    runs: list[tuple[frozenset[Entry], int]] = []
    for block in sorted(answers):
        if not answers[block]:
            break
        if runs and runs[-1][0] == answers[block]:
            runs.pop()
        runs.append((answers[block], block + 1))
    return members, runs


def _usable(entries: tuple[Entry, ...], tags: frozenset[bytes]) -> frozenset[Entry]:
    """A block's entries for these slices, or none unless every slice has one."""
    ours = frozenset(entry for entry in entries if entry.slice_tag in tags)
    return ours if {entry.slice_tag for entry in ours} == tags else frozenset()
