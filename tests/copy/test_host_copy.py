import os
import random
import tracemalloc

import numpy as np
import pytest

from kvcluster.copy import host_copy
from kvcluster.errors import PoolError
from kvcluster.memory.extents import PageShape
from tests.copy.layouts import noise

pytestmark = pytest.mark.usefixtures("each_host_copy")

NUM_PLANES, NUM_BLOCKS = 4, 500


@pytest.mark.parametrize("to_pool", [True, False])
@pytest.mark.parametrize("num_cores", [1, 3])
@pytest.mark.parametrize(("piece", "num_pages"), [(2048, 499), (16_384, 125)])
def test_a_copy_is_exact_on_any_number_of_cores_and_stages_no_payload(
    monkeypatch, piece, num_pages, num_cores, to_pool
):
    monkeypatch.setattr(host_copy, "_THREAD_BYTES", 1 << 20)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(num_cores))
    shape = PageShape.packed([piece] * NUM_PLANES)
    pool, cache = (
        np.random.default_rng(0)
        .integers(1 << 62, size=(2, NUM_BLOCKS * shape.size // 8))
        .view(np.uint8)
    )
    table, planes = pool.reshape(NUM_BLOCKS, NUM_PLANES, -1), cache.reshape(NUM_PLANES, -1, piece)
    pages, blocks = (random.Random(seed).sample(range(NUM_BLOCKS), num_pages) for seed in (0, 1))
    expected_table, expected_planes = table.copy(), planes.copy()
    if to_pool:
        expected_table[pages] = planes[:, blocks].swapaxes(0, 1)
    else:
        expected_planes[:, blocks] = table[pages].swapaxes(0, 1)

    tracemalloc.start()
    try:
        offsets = [page * shape.size for page in pages]
        host_copy.copy_pages(pool, list(planes[:, :, None, None]), offsets, blocks, to_pool, shape)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert np.array_equal(table, expected_table)
    assert np.array_equal(planes, expected_planes)
    assert peak < 400_000  # the payload is 4 MB or more


@pytest.mark.parametrize("size", [1, 63, 64, 255, 256, 257, 319, 4096, 32_768, 32_833, 100_001])
def test_pages_of_any_size_and_alignment_move_exactly(size):
    rng, origin = random.Random(size), noise(1 << 21)
    source = [rng.randrange(len(origin) - size) for _ in range(15)]
    destination = [n * 110_000 + rng.randrange(128) for n in range(15)]
    # The last two are neighbours at both ends, and end where their buffers do.
    last_two = [len(origin) - 2 * size, len(origin) - size]
    source, destination = source + last_two, destination + last_two
    to, expected = noise(1 << 21, 1), noise(1 << 21, 1)
    for start, target in zip(source, destination, strict=True):
        expected[target : target + size] = origin[start : start + size]
    host_copy.copy_slots(to, destination, origin, source, size)
    assert np.array_equal(to, expected)


def test_pages_move_within_one_buffer():
    buffer = np.arange(8, dtype=np.uint8)
    host_copy.copy_slots(buffer, [2, 0], buffer, [4, 6], 2)
    assert buffer.tolist() == [6, 7, 4, 5, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("offset", "block", "cause"),
    [(-512, 0, "pool"), (1024, 0, "pool"), (513, 0, "pool"), (0, 2, "tensor"), (0, -1, "tensor")],
)
def test_a_copy_out_of_bounds_is_refused_before_it_writes(offset, block, cause):
    pool, plane = np.zeros(1024, np.uint8), np.ones((2, 1, 1, 512), np.uint8)
    with pytest.raises(PoolError, match=cause):
        host_copy.copy_pages(pool, [plane], [0, offset], [0, block], True, PageShape(512, [0]))
    assert not pool.any()


def test_a_block_may_not_reach_into_the_next_page():
    pool, plane = np.zeros(1024, np.uint8), np.ones((1, 1, 1, 600), np.uint8)
    with pytest.raises(PoolError, match="does not fit"):
        host_copy.copy_pages(pool, [plane], [0], [0], True, PageShape(512, [0]))
