import dataclasses

import pytest
import torch

from kvcluster.errors import PoolError
from kvcluster.pool.allocator import Allocator
from kvcluster.pool.buffer import PoolBuffer
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.specs import MHASpec
from tests.pool.invariants import check_allocator

MHA = MHASpec(name="full", layers=2, heads=2, head_dim=8, v_head_dim=8, dtype="bfloat16")


def test_geometry_leaves_a_sink_and_adds_one_page_of_padding():
    geometry = PoolGeometry.single_band(MHA, 1 << 20, page_size=4)
    band = geometry.band("full")
    assert (MHA.entry_bytes, band.max_slots, band.min_slot_index) == (128, 8192, 4)
    assert (geometry.floor_bytes, band.pages) == (512, range(1, 2048))
    assert geometry.buffer_bytes == (1 << 20) + 512


def test_no_room_gives_the_size_needed():
    with pytest.raises(PoolError, match=r"no room.*4096 bytes"):
        PoolGeometry.single_band(MHA, 2048, page_size=16)
    assert len(PoolGeometry.single_band(MHA, 4096, page_size=16).band("full").pages) == 1


@pytest.mark.parametrize(("layer", "slot"), [(0, 4), (1, 7), (1, 63)])
def test_a_write_through_a_view_lands_in_its_page(layer, slot):
    buffer = PoolBuffer(PoolGeometry.single_band(MHA, 64 * 128, page_size=4))
    _, values = buffer.mha_rows("full", layer)
    assert values.shape == (16 * 2 * 2 * 4, 2, 8)
    values[buffer.row_of("full", slot)] = -1.2345
    start = slot // 4 * 512 + ((2 * layer + 1) * 4 + slot % 4) * 32
    assert buffer.raw.nonzero().flatten().tolist() == list(range(start, start + 32))
    written = buffer.paged("full")[2 * layer + 1][slot // 4, slot % 4]
    assert torch.equal(written, torch.full((2, 8), -1.2345, dtype=torch.bfloat16))


def test_the_allocator_fills_low_holes_first_and_refuses_stale_handles():
    allocator = Allocator(PoolGeometry.single_band(MHA, 4 * 128, page_size=1))
    handles = allocator.allocate(0, 4)
    assert allocator.offsets(handles) == [128, 256, 384]
    assert allocator.allocate(0) == []
    allocator.free(handles[::2])
    assert allocator.offsets(allocator.allocate(0)) == [128]
    for use in (allocator.free, allocator.offsets):
        with pytest.raises(PoolError, match="stale"):
            use(handles[:1])
    check_allocator(allocator)


def test_a_spec_names_its_bad_field():
    with pytest.raises(PoolError, match=r"K has the empty shape \(0, 8\)"):
        dataclasses.replace(MHA, heads=0)
