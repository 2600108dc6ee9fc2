import contextlib
import gc
import shutil
from functools import partial

import pytest

from kvcluster.copy import gpu_copy
from kvcluster.memory import cuda
from kvcluster.shard import inbox
from kvcluster.transport.nccl import cupy_fabric, links, ring
from tests.builders import TINY_PAGE_BYTES, eventually
from tests.cuda_double.arrays import build_kernels
from tests.cuda_double.cluster import GpuCluster
from tests.cuda_double.installing import installed
from tests.cuda_double.machine import Machine
from tests.in_process import room_for


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return build_kernels(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def machine(host_kernels, monkeypatch):
    """Eight GPUs. The product's buffers are a few pages, so that small copies cross their edges."""
    monkeypatch.setattr(cuda, "PAGE_LOCK_BYTES", 3 * 4096)
    monkeypatch.setattr(gpu_copy, "_STAGE_BYTES", 5 * TINY_PAGE_BYTES)
    monkeypatch.setattr(ring, "HALF_BYTES", 3 * TINY_PAGE_BYTES)
    monkeypatch.setattr(cupy_fabric, "_WARM_UP_BYTES", 4096)
    monkeypatch.setattr(inbox, "MAX_WAIT_S", 0.05)  # a stopped shard lives until this wait ends
    # On a busy test machine, a pull must not give up on NCCL's lanes.
    monkeypatch.setattr(links, "Patience", partial(links.Patience, claim_wait_s=30, claim_ttl_s=30))
    machine = Machine(8, host_kernels)
    with installed(machine):
        yield machine
    machine.check()


@pytest.fixture
def start(machine, redis_server):
    """Starts clusters. Once they stop, all must have been unlocked, unmapped and freed."""

    def start(pages=16, host_pages=None, **options):
        sizes = {"pool_bytes": room_for(pages), "host_bytes": host_pages and room_for(host_pages)}
        return stack.enter_context(GpuCluster(machine, redis_server.url, **sizes, **options))

    def is_all_given_back():
        gpu_copy._idle_stages.clear()  # an engine keeps its stage for as long as it runs
        gc.collect()
        return not machine.held()

    with contextlib.ExitStack() as stack:
        yield start
    with contextlib.suppress(AssertionError):
        eventually(is_all_given_back, timeout_s=10)
    assert machine.held() == []
