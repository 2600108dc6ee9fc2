"""What each worker of one profile has of a request, and how fast it would get the rest.

The hit rule runs once for each distinct holding, however many workers share it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise, repeat
from operator import or_
from typing import NamedTuple, Self, cast

import numpy as np

from kvcluster.client.fleet import Part
from kvcluster.client.search import Found
from kvcluster.index.interface import Entry, TierKind, disk_of
from kvcluster.routing.cost import Floats, Integers
from kvcluster.routing.pull_cost import MIN_TIMED_BYTES, Missing
from kvcluster.routing.speeds import Speeds
from kvcluster.store.hits import Rows, longest_hit, needed

_Span = tuple[bytes, TierKind, int, int]
"""A slice, a tier, and the start and the stop of some neighbouring blocks."""
_Spans = Mapping[_Span, list[bytes]]
"""The shards that have each span, and neither of the blocks next to it."""

_FASTEST_FIRST = ((TierKind.GPU_POOL, TierKind.CPU_POOL), (TierKind.HOST,), (TierKind.DISK,))


class Holdings(NamedTuple):
    """The columns of `Candidates` that come from the index."""

    cached_tokens: Integers
    pool_tokens: Integers
    host_tokens: Integers
    engine_tokens: Integers
    bytes_per_token: Floats
    link_bytes_per_s: Floats

    @classmethod
    def none(cls, num_workers: int) -> Self:
        cached, pool, host, engine = np.zeros((4, num_workers), np.int64)
        link_speeds = np.full(num_workers, Speeds().link_bytes_per_s)
        return cls(cached, pool, host, engine, np.zeros(num_workers), link_speeds)

    def put(self, places: Integers, others: "Holdings") -> None:
        for ours, theirs in zip(self, others, strict=True):
            ours[places] = theirs


def holdings_of(part: Part, found: Found, prefill_speeds: Floats) -> Holdings:
    """The result, like `prefill_speeds`, has a row for each of the part's workers."""
    held = _in_slicing(part, found, prefill_speeds)
    if found.own:  # a worker may be unable to pull the other slicing
        own = _in_slicing(part, found.own, prefill_speeds)
        better = np.flatnonzero(own.cached_tokens >= held.cached_tokens)
        held.put(better, Holdings._make(column[better] for column in own))
    if in_engines := (found.own or found).engine_blocks:
        blocks = np.fromiter(map(in_engines.get, part.cache_tags, repeat(0)), np.int64)
        held.engine_tokens[:] = blocks * found.profile.namespace.block_size
    return held


def _in_slicing(part: Part, found: Found, prefill_speeds: Floats) -> Holdings:
    cohort, rows = part.cohort, part.rows
    held, size = Holdings.none(len(rows)), cohort.profile.namespace.block_size
    spans = _spans_of(found)
    if not (spans and (longest := _hits(found, spans)[-1])):
        return held
    in_pool, local, with_disk = _own_hits(part, found, spans).T
    hits = np.where(cohort.never_pulls[rows], with_disk, longest)
    held.bytes_per_token[:] = cohort.bytes_per_token[rows]
    for hit in set(hits[hits > local].tolist()):
        all_seconds, all_bytes = cohort.pullers(found.profile).costs(_pages(found, spans, hit))
        places = np.flatnonzero((hits == hit) & (hits > local) & (all_bytes[rows] > 0))
        pulling = rows[places]
        seconds, num_bytes = all_seconds[pulling], all_bytes[pulling]
        num_tokens = (hit - local[places]) * size
        # A shard that pulls at any speed must not be expected to compute instead.
        at_most_s = 0.99 * num_tokens / prefill_speeds[places]
        is_weighed = cohort.weighs_pulls[pulling] & (num_bytes >= MIN_TIMED_BYTES)
        seconds = np.where(is_weighed, seconds, np.minimum(seconds, at_most_s))
        held.link_bytes_per_s[places] = num_bytes / seconds
        held.bytes_per_token[places] = num_bytes / num_tokens
    return held._replace(
        cached_tokens=hits * size, pool_tokens=in_pool * size, host_tokens=(local - in_pool) * size
    )


def _spans_of(found: Found) -> _Spans:
    """It visits an entry only where it ends, however many runs it is in."""
    spans: defaultdict[_Span, list[bytes]] = defaultdict(list)
    starts: dict[Entry, int] = {}
    before = nobody = frozenset[Entry]()
    edges = [(blocks.start, entries) for blocks, entries in found.runs]
    for block, entries in (*edges, (found.runs[-1].blocks.stop, nobody)) if edges else ():
        for entry in before - entries:
            spans[entry.slice_tag, entry.tier, starts[entry], block].append(entry.incarnation)
        starts |= dict.fromkeys(entries - before, block)
        before = entries
    return spans


def _own_hits(part: Part, found: Found, spans: _Spans) -> Integers:
    """Returns a row of `_hits` for each worker, from its own shards."""
    # A holding is a set of spans, with one bit for each.
    by_shard: dict[bytes | None, int] = {}
    for number, shards in enumerate(spans.values()):
        bit = 1 << number
        for shard in shards:
            by_shard[shard] = by_shard.get(shard, 0) | bit
    holdings, *others = (list(map(by_shard.get, shards, repeat(0))) for shards in part.shards)
    for other in others:
        holdings = list(map(or_, holdings, other))
    listed, numbers = list(spans), {each: number for number, each in enumerate(set(holdings))}
    hits = [_hits(found, [listed[number] for number in _bits(holding)]) for holding in numbers]
    return np.array(hits).take(np.fromiter(map(numbers.__getitem__, holdings), np.intp), axis=0)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (highest := mask.bit_length() - 1)
        mask ^= 1 << highest


def _hits(found: Found, spans: Collection[_Span]) -> list[int]:
    """Returns the hit in blocks from the spans in pools, in any memory, and in any tier."""
    end, tails = found.runs[-1].blocks.stop, list(found.tails.values())
    present = {tag: bytearray(end) for tag in found.tails}
    rows, hits = cast(Rows, list(present.values())), list[int]()
    for tiers in _FASTEST_FIRST:
        added = [span for span in spans if span[1] in tiers]
        for tag, _, start, stop in added:
            present[tag][start:stop] = b"\1" * (stop - start)
        hits.append(longest_hit(rows, tails, end) if added or not hits else hits[-1])
    return hits


def _pages(found: Found, spans: _Spans, hit: int) -> Iterator[Missing]:
    """Yields all that a hit of that length reads, cut wherever its holders change."""
    wanted = {tag: needed(tail, hit) for tag, tail in found.tails.items()}
    held: dict[bytes, list[tuple[range, frozenset[bytes]]]] = {tag: [] for tag in wanted}
    for (tag, tier, start, stop), shards in spans.items():
        if blocks := range(max(start, wanted[tag].start), min(stop, hit)):
            holders = map(disk_of, shards) if tier is TierKind.DISK else shards
            held[tag].append((blocks, frozenset(holders)))
    for tag, page_bytes in found.profile.page_bytes.items():
        edges = {edge for blocks, _ in held[tag] for edge in (blocks.start, blocks.stop)}
        for start, stop in pairwise(sorted(edges)):
            having = (holders for blocks, holders in held[tag] if start in blocks)
            yield Missing(tag, (stop - start) * page_bytes, frozenset[bytes]().union(*having))
