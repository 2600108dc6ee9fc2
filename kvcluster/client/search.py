"""Asks the index where requests' blocks are: any number of them in two round trips."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple

from kvcluster.errors import RequestHashError
from kvcluster.index.directory import Directory, Members
from kvcluster.index.interface import Entry
from kvcluster.keys.hasher import BlockHasher, BlockHashes
from kvcluster.keys.request import Request
from kvcluster.pool.parts import Tail
from kvcluster.store.hits import longest_hit, needed
from kvcluster.store.profiles import Profile, is_worth_reslicing

_COARSE_PROBES = 32
hasher_for = lru_cache(maxsize=64)(BlockHasher)

Tails = Mapping[bytes, Tail]


class HolderRun(NamedTuple):
    """Neighbouring blocks with the same holders."""

    blocks: range
    entries: frozenset[Entry]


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

    def hit(
        self, counts: Callable[[Entry], bool] = lambda _: True, limit: int | None = None
    ) -> int:
        """In blocks, by the hit rule, from the entries that count."""
        rows: dict[bytes, list[bool]] = {tag: [] for tag in self.tails}
        for blocks, entries in self.runs:
            present = {entry.slice_tag for entry in entries if counts(entry)}
            for tag, row in rows.items():
                row += [tag in present] * len(blocks)
        end = self.runs[-1].blocks.stop if self.runs else 0
        end = end if limit is None else min(end, limit)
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
_Search = Generator[list[bytes], list[tuple[Entry, ...]], Found]
"""Yields the hashes to probe, and is sent their entries."""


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
        searches = {}
        for number, request in enumerate(requests):
            for profile in profiles:
                try:
                    hashes = hasher_for(profile.namespace).hash(request)
                except RequestHashError as error:
                    findings[number][profile] = error
                else:
                    limit = hashes.num_blocks if to_the_end else hashes.num_loadable_blocks
                    searches[number, profile] = _find(profile, hashes, limit)
        members, results = _run_together(directory, list(searches.values()))
        for (number, profile), found in zip(searches, results, strict=True):
            findings[number][profile] = found
        # Each probe brings the registry up to date, and may show another namespace.
        if profiles_of(members) == profiles:
            break
    return members, findings


def _run_together(directory: Directory, searches: list[_Search]) -> tuple[Members, list[Found]]:
    asking = {number: next(each) for number, each in enumerate(searches)}
    results: dict[int, Found] = {}
    while True:
        members, listed = directory.probe(list(chain.from_iterable(asking.values())))
        answers, asked, asking = iter(listed), asking, {}
        for number, hashes in asked.items():
            try:
                asking[number] = searches[number].send(list(islice(answers, len(hashes))))
            except StopIteration as end:
                results[number] = end.value
        if not asking:
            return members, [results[number] for number in range(len(searches))]


def _find(profile: Profile, hashes: BlockHashes, limit: int) -> _Search:
    """The first probe spreads over the prompt. The second asks for every block between two
    neighbours whose answers differ; between others, it assumes no gap."""
    tails = dict(profile.slices)
    whole = {tag for tag, tail in tails.items() if tail is None}
    is_plain = len(whole) == len(tails)
    stride = 1 if limit <= 2 * _COARSE_PROBES or not whole else limit // _COARSE_PROBES + 1
    coarse = [*range(0, limit - 1, stride), limit - 1] if limit else []
    answers = dict(zip(coarse, _of_slices((yield hashes.at(coarse)), tails), strict=True))

    def goes_on(entries: frozenset[Entry]) -> bool:
        return whole <= {entry.slice_tag for entry in entries}

    fine: list[int] = []
    for start, end in pairwise(coarse if stride > 1 else ()):
        if not goes_on(answers[start]):
            break
        # A window's tail or a state may lie at any block, so sampling cannot find it.
        if answers[start] != answers[end] or not is_plain:
            fine += range(start + 1, end)
    if fine:
        answers.update(zip(fine, _of_slices((yield hashes.at(fine)), tails), strict=True))
    runs: list[HolderRun] = []
    for entries, blocks in groupby(sorted(answers), answers.__getitem__):
        if not goes_on(entries):
            break
        runs.append(HolderRun(range(runs[-1].blocks.stop if runs else 0, max(blocks) + 1), entries))
    return Found(profile, hashes, tails, runs)


def _of_slices(listed: list[tuple[Entry, ...]], tails: Tails) -> Iterable[frozenset[Entry]]:
    ours = {each: frozenset(e for e in each if e.slice_tag in tails) for each in set(listed)}
    return map(ours.__getitem__, listed)
