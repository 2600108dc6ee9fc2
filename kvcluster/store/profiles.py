"""The pages that one kind of engine stores, and whose pages it can read besides."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcluster.keys.namespace import Namespace
from kvcluster.keys.ranks import SLICE_TAG_BYTES
from kvcluster.pool.geometry import Footprint
from kvcluster.pool.parts import Tail


class SlicePages(NamedTuple):
    tag: bytes
    page_bytes: int
    whole: bytes
    """It is equal for slices that differ only in their heads, if those can be cut out of a page."""
    heads: tuple[int, int]
    """As in `Slice`."""

    def overlaps(self, other: "SlicePages") -> bool:
        (ours, our_count), (theirs, their_count) = self.heads, other.heads
        return (
            self.whole == other.whole
            and ours * their_count < (theirs + 1) * our_count
            and theirs * our_count < (ours + 1) * their_count
        )


@dataclass(frozen=True)
class Profile:
    """How to look a request up for one kind of engine, and what its pages take."""

    namespace: Namespace
    slices: tuple[tuple[bytes, Tail], ...]
    """The tag and the tail (see the hit rule) of those of all its ranks. A hit needs every one."""
    pages: tuple[SlicePages, ...]
    footprint: Footprint
    sub_pools: tuple[str, ...]
    """The name of each layer group."""
    model: str = field(compare=False)
    """Its name, for people and schedulers."""

    @property
    def page_bytes(self) -> dict[bytes, int]:
        """By slice tag."""
        return {each.tag: each.page_bytes for each in self.pages}

    @property
    def wholes(self) -> frozenset[bytes]:
        return frozenset(each.whole for each in self.pages)

    @property
    def slicing(self) -> bytes:
        """Tells it from the other profiles of its namespace."""
        return hashlib.sha256(b"".join(tag for tag, _ in self.slices)).digest()[:SLICE_TAG_BYTES]

    def sizes_of(self, keys: Sequence[bytes]) -> list[int]:
        if len(sizes := self.footprint.page_bytes) == 1:
            return [sizes[0]] * len(keys)
        by_tag = self.page_bytes
        return [by_tag[key[:SLICE_TAG_BYTES]] for key in keys]

    def can_reslice(self, other: "Profile") -> bool:
        """Whether the other engine's pages hold the same KV, divided among its ranks otherwise."""
        return (
            self.namespace == other.namespace
            and self.slices != other.slices
            and self.wholes == other.wholes
        )

    def sources_of(self, reader: "Profile", tags: Collection[bytes]) -> list[SlicePages]:
        """Returns the slices of this profile that make up those of the reader's."""
        wanted = [each for each in reader.pages if each.tag in tags]
        return [each for each in self.pages if any(map(each.overlaps, wanted))]


def is_worth_reslicing(own_hit: int, other_hit: int) -> bool:
    """A load takes all its pages from one slicing, so a few more blocks do not pay for leaving the
    engine's own."""
    return own_hit < other_hit * 7 / 8
