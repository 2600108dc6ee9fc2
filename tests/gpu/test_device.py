"""A GPU pool and its kernels, in this process."""

import numpy as np
import pytest
import torch

from kvcluster.copy.engine_copy import copy_pages
from kvcluster.copy.kernels import key_seed
from kvcluster.errors import PoolError
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import Extent
from kvcluster.memory.gpus import visible_gpus
from kvcluster.transport.nccl.cupy_fabric import CupyFabric
from tests.copy.layouts import noise, reference_checksum

pytestmark = pytest.mark.gpu


@pytest.fixture
def memory():
    return DeviceMemory.allocate(8 << 20, visible_gpus()[0], 0)


@pytest.mark.parametrize("size", [24, 1001, 2 << 20])
def test_the_checksum_kernel_agrees_with_numpy(memory, size):
    keys, pages = [b"first", b"second"], [Extent(2 * size, size), Extent(size, size)]
    contents = [noise(size, seed) for seed in (1, 2)]
    with memory.writable(pages) as views:
        for view, content in zip(views, contents, strict=True):
            view[:] = content.data
    expected = list(map(reference_checksum, map(key_seed, keys), contents))
    assert CupyFabric(memory).checksums(keys, pages) == expected


def test_a_save_waits_for_the_work_on_the_engines_stream(memory):
    with torch.cuda.stream(torch.cuda.Stream(0)):
        plane = torch.zeros(2, 16, 2, 64, dtype=torch.uint8, device="cuda:0")
        copy_pages(memory, [plane], [2048], [1], to_pool=True)  # compiles the kernel
        torch.cuda._sleep(200_000_000)
        plane.fill_(7)
        copy_pages(memory, [plane], [2048], [1], to_pool=True)
    with memory.readable([Extent(2047, 2050)]) as (view,):
        assert np.frombuffer(view, np.uint8).tolist() == [0, *[7] * 2048, 0]


def test_a_pool_larger_than_the_gpu_is_refused_with_both_sizes():
    with pytest.raises(PoolError, match=r"16 TiB.* does not fit on GPU-.* free"):
        DeviceMemory.allocate(1 << 44, visible_gpus()[0], 0)
