import random

import pytest
import torch

from kvcluster.copy import engine_copy
from kvcluster.memory.host import HostMemory
from kvcluster.model.dtypes import ELEMENT_BYTES
from kvcluster.pool.buffer import PoolBuffer
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.specs import MHASpec
from tests.copy.layouts import LAYOUTS, check_copy, engine_plane

SMALL = [(9, 4, 3, width) for width in (5, 7, 5, 7)]
LARGE = [(9, 16, 4, 128)] * 2
SCATTERED = ([5, 1, 2, 6, 3], [0, 7, 8, 4, 2])


def check(layout, dtype, shapes, pages, blocks, to_pool):
    memory = HostMemory.allocate(1 << 19)

    def copy(planes, offsets, blocks, to_pool):
        engine_copy.copy_pages(memory, planes, offsets, blocks, to_pool=to_pool)

    check_copy(copy, memory.array, layout, dtype, shapes, pages, blocks, to_pool)


@pytest.mark.usefixtures("each_host_copy")
@pytest.mark.parametrize("to_pool", [True, False])
class TestExactBytes:
    @pytest.mark.parametrize("shapes", [SMALL, LARGE], ids=["small", "large"])
    @pytest.mark.parametrize("dtype", ELEMENT_BYTES)
    @pytest.mark.parametrize("layout", [*LAYOUTS, "strided_last"])
    def test_scattered_blocks(self, layout, dtype, shapes, to_pool):
        check(layout, getattr(torch, dtype), shapes, *SCATTERED, to_pool)

    @pytest.mark.parametrize("count", [0, 1, 7])
    def test_neighbouring_blocks(self, count, to_pool):
        check("token_major", torch.bfloat16, LARGE, range(2, 2 + count), range(count), to_pool)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_many_small_blocks_against_two_runs_of_pages(self, layout, to_pool):
        pages = [*range(120, 60, -1), *range(50)]
        blocks = random.Random(0).sample(range(200), len(pages))
        check(layout, torch.float16, [(200, 16, 2, 64)], pages, blocks, to_pool)

    def test_more_blocks_than_one_stage_takes(self, monkeypatch, to_pool):
        monkeypatch.setattr(engine_copy, "_STAGED_BYTES", 1200)
        check("strided_last", torch.float16, SMALL, *SCATTERED, to_pool)


@pytest.mark.parametrize("layout", ["token_major", "strided_last"])
def test_tensors_made_in_inference_mode_are_filled_outside_it(layout):
    memory = HostMemory.allocate(4096)
    with torch.inference_mode():
        plane, _ = engine_plane(layout, (3, 4, 2, 8), torch.bfloat16)
    assert plane.is_inference()
    engine_copy.copy_pages(memory, [plane], [128], [0], to_pool=True)
    engine_copy.copy_pages(memory, [plane], [128], [2], to_pool=False)
    assert torch.equal(plane[2].view(torch.int16), plane[0].view(torch.int16))


@pytest.mark.parametrize("v_head_dim", [8, 4])
def test_the_pool_buffers_views_show_what_was_copied(v_head_dim):
    spec = MHASpec(name="a", layers=3, heads=2, head_dim=8, v_head_dim=v_head_dim, dtype="float16")
    memory = HostMemory.allocate(10_000)
    geometry = PoolGeometry.single_band(spec, memory.num_bytes - 4 * spec.entry_bytes, 4)
    planes = [
        engine_plane("head_major", (5, 4, *plane.shape), torch.float16, seed)[0]
        for seed, plane in enumerate(spec.planes)
    ]
    offsets = [page * geometry.band("a").page_bytes for page in (4, 1)]

    engine_copy.copy_pages(memory, planes, offsets, [2, 3], to_pool=True)

    views = PoolBuffer(geometry, torch.from_numpy(memory.array)).paged("a")
    for view, plane in zip(views, planes, strict=True):
        assert torch.equal(view.view(torch.int16)[[4, 1]], plane.view(torch.int16)[[2, 3]])
