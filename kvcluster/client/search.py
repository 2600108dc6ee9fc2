"""Asks the index where requests' blocks are: any number of them in two round trips."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from operator import itemgetter

from kvcluster.errors import RequestHashError
from kvcluster.index.directory import Directory
from kvcluster.index.interface import Entry, TierKind
from kvcluster.index.members import Members
from kvcluster.index.spans import HolderRun, Span
from kvcluster.keys.hasher import BlockHasher, BlockHashes
from kvcluster.keys.request import Request
from kvcluster.pool.parts import Tail
from kvcluster.store.hits import longest_hit, needed
from kvcluster.store.profiles import Profile, is_worth_reslicing

hasher_for = lru_cache(maxsize=64)(BlockHasher)
_TAG = itemgetter(Entry._fields.index("slice_tag"))

Tails = Mapping[bytes, Tail]


@dataclass(frozen=True)
class Found:
    """What the index lists of one request, in one profile."""

    profile: Profile
    hashes: BlockHashes
    tails: Tails
    runs: list[HolderRun]
    """From block 0, without gaps."""
    own: "Found | None" = None
    """If this is another slicing's, what the engine's own has."""
    engine_blocks: Mapping[bytes, int] = field(default_factory=dict)
    """By tag, how many of the first blocks an engine has in its own cache."""

    def hit(self, counts: Callable[[Entry], bool] | None = None, limit: int | None = None) -> int:
        """In blocks, by the hit rule, from the entries that count, which by default all do."""
        end = self.runs[-1].blocks.stop if self.runs else 0
        end = end if limit is None else min(end, limit)
        if counts is None and all(tail is None for tail in self.tails.values()):
            return end
        rows: dict[bytes, list[bool]] = {tag: [] for tag in self.tails}
        for blocks, entries in self.runs:
            present = {entry.slice_tag for entry in filter(counts, entries)}
            for tag, row in rows.items():
                row += [tag in present] * len(blocks)
        return longest_hit(list(rows.values()), list(self.tails.values()), end)

    def needs(self, boundary: int, tag: bytes) -> list[tuple[range, list[Entry]]]:
        """The blocks of one slice that a hit of that length reads, and who has them."""
        wanted = needed(self.tails[tag], boundary)
        return [
            (shared, [entry for entry in entries if entry.slice_tag == tag])
            for blocks, entries in self.runs
            if (shared := range(max(blocks.start, wanted.start), min(blocks.stop, wanted.stop)))
        ]


Findings = dict[Profile, Found | RequestHashError]


def search_any_slicing(
    directory: Directory,
    requests: Sequence[Request],
    profiles_of: Callable[[Members], list[Profile]],
) -> tuple[Members, list[Findings]]:
    """As `search`, but a profile finds another slicing's hit where a load would take it."""
    members, findings = search(directory, requests, lambda m: with_slicings(m, profiles_of(m)))
    slicings = {profile: members.other_slicings(profile) for profile in profiles_of(members)}

    def best(found: Findings, profile: Profile) -> Found | RequestHashError:
        own = found[profile]
        if not (slicings[profile] and isinstance(own, Found)):
            return own
        others = (each for each in map(found.get, slicings[profile]) if isinstance(each, Found))
        other = max(others, key=Found.hit, default=own)
        return replace(other, own=own) if is_worth_reslicing(own.hit(), other.hit()) else own

    return members, [{p: best(found, p) for p in slicings if p in found} for found in findings]


def with_slicings(members: Members, profiles: list[Profile]) -> list[Profile]:
    others = chain.from_iterable(map(members.other_slicings, profiles))
    return list(dict.fromkeys((*profiles, *others)))


def search(
    directory: Directory,
    requests: Sequence[Request],
    profiles_of: Callable[[Members], list[Profile]],
    *,
    to_the_end: bool = False,
) -> tuple[Members, list[Findings]]:
    """Each request in each profile. `to_the_end` takes in a block that ends with the prompt."""
    members = directory.members()
    for _ in range(2):
        profiles = profiles_of(members)
        findings: list[Findings] = [{} for _ in requests]
        asked = []
        for number, request in enumerate(requests):
            for profile in profiles:
                try:
                    hashes = hasher_for(profile.namespace).hash(request)
                except RequestHashError as error:
                    findings[number][profile] = error
                else:
                    limit = hashes.num_blocks if to_the_end else hashes.num_loadable_blocks
                    asked.append((number, profile, hashes, Span.sampling(hashes, limit)))
        members, answers = directory.probe([span for *_, span in asked])
        for (number, profile, hashes, _), runs in zip(asked, answers, strict=True):
            findings[number][profile] = _found(profile, hashes, runs)
        # Each probe brings the registry up to date, and may show another namespace.
        if profiles_of(members) == profiles:
            break
    return members, findings


def _found(profile: Profile, hashes: BlockHashes, listed: list[HolderRun]) -> Found:
    """Keeps the profile's pages, as far as every slice that needs all blocks has them."""
    tails, engine = dict(profile.slices), TierKind.ENGINE
    whole = {tag for tag, tail in tails.items() if tail is None}
    runs: list[HolderRun] = []
    engine_blocks: dict[bytes, int] = {}
    before = others = leading = frozenset[Entry]()
    for blocks, entries in listed:
        # Only entries that begin or end here are visited, since a fleet may share a prefix.
        new = [e for e in entries - before if e.tier is engine or e.slice_tag not in tails]
        before, others = entries, others.union(new)
        leading = entries & (leading if blocks.start else {e for e in new if e.tier is engine})
        engine_blocks |= dict.fromkeys(map(_TAG, leading), blocks.stop)
        if (runs[-1].blocks.stop if runs else 0) == blocks.start:
            pages = entries - others if others else entries
            if whole <= set(map(_TAG, pages)):
                runs.append(HolderRun(blocks, pages))
    return Found(profile, hashes, tails, runs, engine_blocks=engine_blocks)
