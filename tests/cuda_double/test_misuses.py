"""The double catches each misuse, also when the product commits it."""

import threading
import weakref

import numpy as np
import pytest

from kvcluster.copy import gpu_copy
from kvcluster.memory import cuda as products_cuda
from kvcluster.memory.cuda import on_gpu
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import Extent
from kvcluster.memory.host import HostMemory
from kvcluster.memory.page_locks import page_lock
from tests.builders import BLOCK, kv_bytes, saved_prompt
from tests.cuda_double import cuda, runtime, torch_cuda
from tests.cuda_double.machine import MisuseError
from tests.cuda_double.queues import POISON, bytes_at


@pytest.fixture
def process(machine):
    """The test runs as a new thread of a process whose GPU is number 3."""
    process = machine.process("tester", 3)
    with process.new_thread():
        yield process


def take_misuse(machine):
    (misuse,), machine.misuses = machine.misuses, []
    return misuse


def test_leaving_a_device_block_on_a_new_thread_opens_a_foreign_context(machine, process):
    with pytest.raises(MisuseError), cuda.Device(3):
        assert process.contexts == {3}
    assert "context on GPU 0" in take_misuse(machine)


def test_on_gpu_opens_no_other_context_and_goes_back_to_an_earlier_one(machine, process):
    with on_gpu(3):
        pass
    assert process.contexts == {3}
    process.gpu = 5
    with on_gpu(5):
        assert runtime.getDevice() == 5
    assert runtime.getDevice() == 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_background_threads_first_call_uses_gpu_0(machine, process):
    runtime.setDevice(3)
    thread = threading.Thread(target=runtime.memGetInfo)
    thread.start()
    thread.join()
    assert "tester opened a context on GPU 0" in take_misuse(machine)


def test_a_finalizer_has_no_context_of_its_own(machine, process):
    runtime.setDevice(3)
    finalizer = weakref.finalize(process, runtime.memGetInfo)
    with pytest.raises(MisuseError):
        finalizer()
    assert "context on GPU 0" in take_misuse(machine)


def test_a_stream_that_a_new_thread_drops_opens_a_foreign_context(machine, process):
    runtime.setDevice(3)
    streams = [cuda.Stream(non_blocking=True)]
    with process.new_thread():
        streams.clear()
    assert "context on GPU 0" in take_misuse(machine)


def test_a_copy_shows_poison_until_its_own_stream_is_synchronised(machine, process):
    memory, source, target = DeviceMemory.allocate(8, 3), np.arange(8, dtype=np.uint8), np.zeros(1)
    stream = cuda.Stream(non_blocking=True)
    for to, origin in ((memory.pointer, source.ctypes.data), (target.ctypes.data, memory.pointer)):
        runtime.memcpyAsync(to, origin, 8, runtime.memcpyDefault, stream.ptr)
    runtime.streamSynchronize(0)
    assert target.tobytes() == bytes([POISON] * 8)
    with pytest.raises(AssertionError, match="never synchronised"):
        machine.check()
    stream.synchronize()
    assert target.tobytes() == source.tobytes()
    del stream


@pytest.mark.parametrize("num_blocks", [4, 30], ids=["pool", "host"])
def test_a_load_that_did_not_synchronise_would_give_poison(start, monkeypatch, num_blocks):
    engine, tokens = start(nodes=1, host_pages=64).engine(0), num_blocks * BLOCK
    (request, kv), loaded = saved_prompt(engine, num_blocks), engine.empty_kv(tokens)
    tables, asarray = [], gpu_copy.import_cupy().asarray
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "streamSynchronize", lambda stream: None)
        patch.setattr("cupy.asarray", lambda a: tables.append(asarray(a)) or tables[-1])
        assert engine.load(request, loaded) == tokens
    assert set(kv_bytes(loaded, tokens)) == {POISON}
    with engine.thread():
        torch_cuda.current_stream(engine.process.gpu).synchronize()
    assert kv_bytes(loaded, tokens) == kv_bytes(kv, tokens)


def test_a_copy_may_not_span_two_page_locked_regions(machine, process):
    size = 2 * products_cuda.PAGE_LOCK_BYTES
    host, memory, whole = HostMemory.allocate(size), DeviceMemory.allocate(size, 3), Extent(0, size)
    page_lock(host, 3)
    host.array[:] = 5
    with pytest.raises(MisuseError):
        runtime.memcpyAsync(memory.pointer, host.pointer, size, runtime.memcpyDefault, 0)
    assert "crossed the edge of a locked region" in take_misuse(machine)

    memory.copy(memory.pointer, [whole], host.pointer, [whole])
    assert process.copies == [("locked", "device", size // 2)] * 2
    assert (bytes_at(memory.pointer, size) == 5).all()


def test_a_process_cannot_use_anothers_address_or_open_its_own_handle(machine, process):
    memory = DeviceMemory.allocate(8, 3)
    with pytest.raises(MisuseError):
        DeviceMemory.open(memory.ipc_handle(), 8, 3)
    assert "its own IPC handle" in take_misuse(machine)
    with machine.process("other", 3).new_thread(), on_gpu(3), pytest.raises(MisuseError):
        runtime.memset(memory.pointer, 0, 8)
    assert "an address in tester" in take_misuse(machine)


def test_memory_counts_as_held_until_it_is_given_back(machine, process):
    host, memory = HostMemory.allocate(4096), DeviceMemory.allocate(8, 3)
    page_lock(host, 3)
    assert machine.held() == ["tester: 8 device bytes", "tester: 4096 locked bytes"]
    del host, memory
    assert machine.held() == []
