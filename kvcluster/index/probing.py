"""Finds who holds the blocks of some spans, in one round trip or two.

The first reads every run. The second is needed only where prompts part within a run: it reads the
blocks that may be listed singly, and what a remembered crowd may have gained since it was read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice

from kvcluster.index.crowds import MIN_ENTRIES, Crowd, Crowds
from kvcluster.index.entries import SINGLE_KEY_BYTES, in_every_tier
from kvcluster.index.interface import Blocks
from kvcluster.index.listing import NOBODY, Holders, Listing, Writers
from kvcluster.index.spans import HolderRun, Span
from kvcluster.keys.runs import RUN_BLOCKS

_UNLISTED = Listing({}, None)


@dataclass(slots=True)
class _Unclear:
    """A part of a span whose blocks must be compared one by one."""

    run: bytes
    blocks: range
    listing: Listing
    later_fields: list[bytes] | None
    """If the listing is a remembered crowd's, the fields that the next run has now."""
    hashes: list[bytes] = field(default_factory=list)
    holders: list[Holders] = field(default_factory=list)


def probe(
    blocks: Blocks,
    crowds: Crowds,
    spans: Sequence[Span],
    writers_at: Callable[[bytes], Writers],
    now: float,
) -> list[list[HolderRun]]:
    """Each span's answer covers all of its blocks. `writers_at` is told the membership's epoch."""
    runs = [run for span in spans for run, _ in span.parts]
    epoch, values, remembered = _read_runs(blocks, crowds, runs, now)
    writers = writers_at(epoch)
    if void := [runs[at] for at, each in remembered.items() if not each.listing(writers).everyone]:
        for run in void:  # its holders have probably listed it again, in their new terms
            crowds.drop(run)
        epoch, values, remembered = _read_runs(blocks, crowds, runs, now)
        writers = writers_at(epoch)
    listings = [Listing(each, writers) if each else _UNLISTED for each in values]
    later_fields: list[list[bytes] | None] = [None] * len(runs)
    for at, crowd in remembered.items():
        listings[at] = crowd.listing(writers)
        is_read = at + 1 < len(runs) and at + 1 not in remembered
        later_fields[at] = list(values[at + 1])[:MIN_ENTRIES] if is_read else []
    read = zip(listings, later_fields, strict=True)
    found = [_first_look(span, read) for span in spans]
    unclear = [each for parts in found for each in parts if isinstance(each, _Unclear)]
    _clear_up(blocks, unclear, writers)
    return [_joined(parts) for parts in found]


def _first_look(
    span: Span, read: Iterator[tuple[Listing, list[bytes] | None]]
) -> list[HolderRun | _Unclear]:
    """Takes the span's runs from `read`. Those that stay unclear get their blocks' hashes."""
    parts, unclear, samples = list[HolderRun | _Unclear](), list[_Unclear](), span.samples
    start, holders = 0, None
    for (run, some), (listing, later) in zip(span.parts, read, strict=False):
        last = samples.get(some.stop - 1)
        is_clear = not listing.everyone or (last and listing.seems_whole(_slots(some), last))
        if holders is not None and not (is_clear and holders is listing.everyone):
            parts.append(HolderRun(range(start, some.start), holders))
            holders = None
        if not is_clear:
            unclear.append(_Unclear(run, some, listing, later))
            parts.append(unclear[-1])
        elif holders is None:
            start, holders = some.start, listing.everyone
    if holders is not None:
        parts.append(HolderRun(range(start, span.parts[-1][1].stop), holders))
    if unclear:
        hashes = iter(span.hashes_at(list(chain.from_iterable(each.blocks for each in unclear))))
        for each in unclear:
            each.hashes += islice(hashes, len(each.blocks))
    return parts


def _read_runs(
    blocks: Blocks, crowds: Crowds, runs: list[bytes], now: float
) -> tuple[bytes, list[dict[bytes, bytes]], dict[int, Crowd]]:
    remembered = crowds.among(runs, now)
    epoch, values = blocks.read(runs, {at: each.checked for at, each in remembered.items()})
    if dispersed := [runs[at] for at in remembered if not values[at]]:
        for run in dispersed:
            crowds.drop(run)
        return _read_runs(blocks, crowds, runs, now)
    for run, its_values in zip(runs, values, strict=True):
        if len(its_values) >= MIN_ENTRIES:
            crowds.keep(run, its_values, now)
    return epoch, values, remembered


def _clear_up(blocks: Blocks, parts: list[_Unclear], writers: Writers) -> None:
    keys, only, askers = list[bytes](), dict[int, list[bytes]](), list[tuple[_Unclear, int]]()
    for part in parts:
        part.holders, singles = part.listing.compare(_slots(part.blocks), part.hashes)
        if part.later_fields is not None and NOBODY in part.holders:
            singles = list({*singles, *(at for at, each in enumerate(part.holders) if not each)})
            if part.later_fields:
                only[len(keys)] = list({f for e in part.later_fields for f in in_every_tier(e)})
                keys.append(part.run)
                askers.append((part, -1))
        keys += [part.hashes[at][:SINGLE_KEY_BYTES] for at in singles]
        askers += [(part, at) for at in singles]
    united: dict[tuple[Holders, tuple[bytes, ...]], Holders] = {}
    for (part, at), values in zip(askers, blocks.read(keys, only)[1] if keys else (), strict=True):
        if values and at < 0:
            gained, _ = Listing(values, writers).compare(_slots(part.blocks), part.hashes)
            part.holders = [old or new for old, new in zip(part.holders, gained, strict=True)]
        elif values:
            if (pair := (part.holders[at], tuple(values))) not in united:
                united[pair] = part.holders[at] | Listing(values, writers).everyone
            part.holders[at] = united[pair]


def _joined(parts: list[HolderRun | _Unclear]) -> list[HolderRun]:
    runs: list[HolderRun] = []
    for part in parts:
        for each in (part,) if isinstance(part, HolderRun) else _runs_of(part):
            if runs and runs[-1].entries == each.entries:
                runs[-1] = HolderRun(range(runs[-1].blocks.start, each.blocks.stop), each.entries)
            else:
                runs.append(each)
    return runs


def _runs_of(part: _Unclear) -> Iterator[HolderRun]:
    stop = part.blocks.start
    for entries, same in groupby(part.holders):
        start, stop = stop, stop + len(list(same))
        yield HolderRun(range(start, stop), entries)


def _slots(blocks: range) -> range:
    first = blocks.start % RUN_BLOCKS
    return range(first, first + len(blocks))
