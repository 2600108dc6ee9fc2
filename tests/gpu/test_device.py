"""GPU memory, page-locking and the kernels, in this process."""

import numpy as np
import pytest
import torch

from kvcluster.copy import gpu_copy
from kvcluster.copy.between import copy_between
from kvcluster.copy.engine_copy import copy_pages
from kvcluster.copy.kernels import key_seed
from kvcluster.errors import PoolError
from kvcluster.memory import cuda
from kvcluster.memory.device import DeviceMemory, free_bytes_on, require_fit
from kvcluster.memory.extents import Extent
from kvcluster.memory.gpus import visible_gpus
from kvcluster.memory.host import HostMemory
from kvcluster.memory.medium import Slots
from kvcluster.memory.page_locks import page_lock
from kvcluster.transport.nccl.cupy_fabric import CupyFabric
from tests.copy.layouts import noise, reference_checksum

pytestmark = pytest.mark.gpu

SIZE = 8 << 20


@pytest.fixture
def memory():
    memory = DeviceMemory.allocate(SIZE, 0)
    memory.clear()
    return memory


@pytest.fixture(params=["page-locked", "pageable"])
def host(request, monkeypatch):
    """Its page-locked parts and the stage are small, so that copies cross their edges."""
    monkeypatch.setattr(cuda, "PAGE_LOCK_BYTES", 1 << 20)
    monkeypatch.setattr(gpu_copy, "_STAGE_BYTES", 1 << 20)
    host = HostMemory.allocate(SIZE)
    if request.param == "page-locked":
        page_lock(host, 0)
    return host


@pytest.mark.parametrize("size", [24, 1001, 2 << 20])
def test_the_checksum_kernel_agrees_with_numpy(memory, size):
    keys, offsets = [b"first", b"second"], [2 * size, size]
    contents = [noise(size, seed) for seed in (1, 2)]
    with memory.writable([Extent(offset, size) for offset in offsets]) as views:
        for view, content in zip(views, contents, strict=True):
            view[:] = content.data
    expected = list(map(reference_checksum, map(key_seed, keys), contents))
    assert CupyFabric(0).checksums(keys, Slots(memory, offsets, size)) == expected


def check_that_a_save_waits(medium):
    with torch.cuda.stream(torch.cuda.Stream(0)):
        plane = torch.zeros(2, 16, 2, 64, dtype=torch.uint8, device="cuda:0")
        copy_pages(medium, [plane], [2048], [1], to_pool=True, gpu=0)  # compiles the kernel
        torch.cuda._sleep(200_000_000)
        plane.fill_(7)
        copy_pages(medium, [plane], [2048], [1], to_pool=True, gpu=0)
    with medium.readable([Extent(2047, 2050)]) as (view,):
        assert np.frombuffer(view, np.uint8).tolist() == [0, *[7] * 2048, 0]


def test_a_save_to_the_pool_waits_for_the_work_on_the_engines_stream(memory):
    check_that_a_save_waits(memory)


def test_a_save_to_the_host_tier_waits_for_the_work_on_the_engines_stream(host):
    check_that_a_save_waits(host)


def test_an_engine_writes_and_reads_the_host_tier_in_place(host):
    shape, page_bytes = (100, 16, 3, 512), 2 * 16 * 3 * 512
    contents = [noise(int(np.prod(shape)), seed).reshape(shape) for seed in (1, 2)]
    planes = [torch.from_numpy(each).to("cuda:0") for each in contents]
    offsets, blocks = [page * page_bytes for page in range(3, 103)], list(range(99, -1, -1))

    copy_pages(host, planes, offsets, blocks, to_pool=True, gpu=0)
    pages = host.array[offsets[0] : offsets[-1] + page_bytes]
    assert np.array_equal(pages, np.stack(contents, axis=1)[::-1].ravel())

    loaded = [torch.zeros_like(each) for each in planes]
    copy_pages(host, loaded, offsets, blocks, to_pool=False, gpu=0)
    assert all(map(torch.equal, loaded, planes))


def test_the_copy_engine_moves_pages_between_the_tiers(memory, host):
    size = 3 << 19
    host.array[: 2 * size] = content = noise(2 * size)
    copy_between(Slots(host, [0, size], size), Slots(memory, [2 * size, 0], size))
    copy_between(Slots(memory, [2 * size, 0], size), Slots(host, [3 * size, 4 * size], size))
    assert np.array_equal(host.array[3 * size : 5 * size], content)


def test_a_pool_larger_than_the_gpu_is_refused_with_both_sizes():
    with pytest.raises(PoolError, match=r"16 TiB.* does not fit on GPU-.* free"):
        require_fit(1 << 44, 0, free_bytes_on(0), visible_gpus()[0])
    with pytest.raises(PoolError, match="cannot allocate 16 TiB on the GPU"):
        DeviceMemory.allocate(1 << 44, 0)
