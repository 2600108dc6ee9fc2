"""Reads a rank's slice out of the pages of an engine with another tensor-parallel size.

heads       0   1   2   3
TP=1      [ a   a   a   a ]         Rank 1 of TP=2 takes a part of one wider page,
TP=2      [ b   b | c   c ]         or each half of its slice from a narrower one.
TP=4      [ d | e | f | g ]
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kvcluster.copy.paged import Blocks
from kvcluster.errors import MismatchError
from kvcluster.pool.parts import Part, Split

Heads = tuple[int, int]


class _Overlap(NamedTuple):
    """Along the split axis."""

    our_start: int
    their_start: int
    length: int


def reslice(part: Part, target: Blocks, heads: Heads, page_bytes: int) -> tuple[Part, Blocks]:
    """Returns where the pages of the slice with those heads hold some of this part, and the pieces
    of the engine's tensors in which that belongs."""
    if heads == part.slice.heads:
        return part, target
    planes, starts, strides, tensors, plane_start = [], [], [], [], 0
    for plane, split, tensor in zip(part.planes, part.splits, target.planes, strict=True):
        shape = list(tensor.shape[1:])
        shape[split.axis] = sum(len(_units(n, heads)) * length for n, length in split.runs)
        steps = [math.prod(shape[axis + 1 :]) * tensor.element_size() for axis in range(3)]
        for overlap in _overlaps(split, part.slice.heads, heads):
            planes.append(replace(plane, shape=tuple(shape)))
            starts.append(plane_start + overlap.their_start * steps[split.axis])
            strides.append((steps[0], steps[1]))
            tensors.append(tensor.narrow(1 + split.axis, overlap.our_start, overlap.length))
        plane_start += shape[0] * steps[0] * part.sub_blocks
    if plane_start != page_bytes:
        raise MismatchError(f"the other engine's page has {page_bytes} bytes, not {plane_start}")
    theirs = replace(
        part,
        planes=tuple(planes),
        starts=tuple(starts),
        strides=tuple(strides),
        page_bytes=page_bytes,
    )
    return theirs, replace(target, planes=tensors)


def _overlaps(split: Split, our_heads: Heads, their_heads: Heads) -> Iterator[_Overlap]:
    our_start = their_start = 0
    for num_units, length in split.runs:
        ours, theirs = _units(num_units, our_heads), _units(num_units, their_heads)
        if both := range(max(ours.start, theirs.start), min(ours.stop, theirs.stop)):
            yield _Overlap(
                our_start + (both.start - ours.start) * length,
                their_start + (both.start - theirs.start) * length,
                len(both) * length,
            )
        our_start += len(ours) * length
        their_start += len(theirs) * length


def _units(num_units: int, heads: Heads) -> range:
    """With fewer units than slices, neighbouring slices hold the same one."""
    first = heads[0] * num_units // heads[1]
    return range(first, first + max(num_units // heads[1], 1))
