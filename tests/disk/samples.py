"""Headers and records as a shard would write them."""

from kvcluster.disk.format import Header
from kvcluster.keys.namespace import Namespace
from kvcluster.pool.geometry import Footprint
from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.disk.records import ALIGNMENT, Record
from kvcluster.store.disk.roll_call import Roll
from kvcluster.store.invalidation import Selector
from kvcluster.store.profiles import Profile, SlicePages
from kvcluster.store.records import Origin
from tests.builders import BLOCK, tiny_model

SLAB = b"slab id1"
PROFILE = Profile(
    Namespace.of(tiny_model(), BLOCK),
    ((b"\0tag", None),),
    (SlicePages(b"\0tag", 2048, b"whole", (0, 1)),),
    Footprint((2048,), 2048),
    ("full",),
    "tiny",
)
ORIGIN = Origin(b"namespace", "v1", None, b"salt", PROFILE)


def header_of(generation):
    ledger = Ledger.of(b"author", generation, Selector(weights="v1", salt=b"salt"))
    return Header(SLAB, generation, Roll({b"author": 2}, frozenset([SLAB])), ledger)


def record_of(first, num_pages):
    """Its pages are so many units of alignment into the slab. Its keys hold the entry's magic."""
    keys = b"".join(b"\0KVCJ%07d" % (first + page) for page in range(num_pages))
    return Record(first * ALIGNMENT, 2048, num_pages, keys, ORIGIN, b"checksum" * num_pages)


def described(entries):
    """Makes records and their positions comparable."""
    return [
        (each.offset, each.page_bytes, each.keys(), each.checksums, each.origin, position)
        for each, position in entries
    ]
