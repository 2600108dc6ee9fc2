"""An allocator whose layouts come and go."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kvcluster.pool.allocator import Allocator
from kvcluster.pool.geometry import Footprint, PoolGeometry
from tests.pool.invariants import check_allocator

BUFFER_BYTES = 400
LAYOUTS = [
    Footprint((8,), 8),
    Footprint((3, 50), 3),
    Footprint((8, 12, 20), 12),
    Footprint((7,), 7),
]
STEPS = st.tuples(st.sampled_from(LAYOUTS), st.integers(0, 2), st.integers(-30, 30), st.booleans())


@settings(max_examples=80)
@given(st.lists(STEPS, max_size=25))
def test_every_page_keeps_its_bytes(steps):
    buffer, live = bytearray(BUFFER_BYTES), {}

    def move(moves):
        for source, destination, size in moves:
            buffer[destination : destination + size] = buffer[source : source + size]

    allocator = Allocator(PoolGeometry.empty(BUFFER_BYTES), move)
    for number, (layout, group, count, is_leased) in enumerate(steps):
        size = layout.page_bytes[group % len(layout.page_bytes)]
        for handle in list(live)[: max(-count, 0)]:
            allocator.free([handle])
            del live[handle]
        for page in range(count):
            for handle in allocator.allocate(allocator.bands_for(layout)[size]):
                (offset,) = allocator.offsets([handle])
                buffer[offset : offset + size] = live[handle] = bytes(
                    [(7 * number + page) % 256] * size
                )
                allocator.make_movable([] if is_leased else [handle])
        check_allocator(allocator)
        for content, offset in zip(live.values(), allocator.offsets(list(live)), strict=True):
            assert buffer[offset : offset + len(content)] == content


def test_a_layout_that_has_gone_gives_back_its_sink_too():
    allocator = Allocator(PoolGeometry.empty(BUFFER_BYTES))
    allocator.free(allocator.allocate(allocator.bands_for(Footprint((100,), 100))[100]))
    band = allocator.bands_for(Footprint((8,), 8))[8]
    assert len(allocator.allocate(band, 100)) == BUFFER_BYTES // 8 - 2


def test_a_layout_that_does_not_fit_gets_no_band():
    assert Allocator(PoolGeometry.empty(BUFFER_BYTES)).bands_for(Footprint((150,), 150)) == {}


def test_two_layouts_in_use_keep_their_empty_bands():
    allocator, chains = Allocator(PoolGeometry.empty(BUFFER_BYTES)), []
    for layout in [Footprint((8, 9), 9), Footprint((5, 6), 6)] * 2:
        allocator.allocate(allocator.bands_for(layout)[layout.page_bytes[0]])
        chains.append(list(allocator._chain))
    assert chains[1] == chains[2] == chains[3]
