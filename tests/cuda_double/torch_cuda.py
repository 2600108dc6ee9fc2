"""What copy/torch_cuda.py uses of torch. A "GPU" tensor is a CPU tensor over device memory."""

import contextlib
import math
from types import SimpleNamespace

import torch

from tests.cuda_double.cuda import collected_memory
from tests.cuda_double.machine import running_thread, this_thread
from tests.cuda_double.queues import Work, new_stream, queue_on


def ordinal_of(tensor):
    thread = running_thread()
    region = thread and thread.process.region_of(tensor.untyped_storage().data_ptr(), 1)
    return region.gpu if region else None


def empty(size, *, dtype, device):
    if device == "cpu":
        return torch.empty(size, dtype=dtype)
    gpu = torch.device(device).index
    this_thread().process.open_context(gpu)  # torch leaves the thread's selection as it was
    raw = collected_memory("array", math.prod(size) * dtype.itemsize, gpu)
    return torch.from_numpy(raw).view(dtype).view(size) if len(raw) else torch.empty(size).to(dtype)


class Stream:
    def __init__(self, device, priority=0, *, cuda_stream=None):
        self.device = device
        self.cuda_stream = new_stream(device) if cuda_stream is None else cuda_stream
        this_thread().process.open_context(device)
        self._queue = queue_on(device, self.cuda_stream)

    def synchronize(self):
        self._queue.synchronize()

    def record_event(self):
        return self._queue, self._queue.add(Work())

    def wait_event(self, event):
        queue, work = event
        self._queue.add(Work(is_ready=lambda: queue.advance(work)))


def current_stream(device):
    return this_thread().torch_stream or Stream(device, cuda_stream=0)


@contextlib.contextmanager
def stream(stream):
    """Leaving it selects the earlier stream's GPU, which on a new thread is GPU 0."""
    thread = this_thread()
    earlier_gpu, earlier_stream = thread.gpu or 0, thread.torch_stream
    thread.select(stream.device)
    thread.torch_stream = stream
    try:
        yield
    finally:
        thread.torch_stream = earlier_stream
        thread.select(earlier_gpu)


def queue_engine_work(run):
    """Queues a function on torch's current stream, in the place of an engine's kernel."""
    current_stream(this_thread().process.gpu)._queue.add(Work(run))


cuda = SimpleNamespace(
    Stream=Stream,
    current_device=lambda: this_thread().gpu or 0,
    current_stream=current_stream,
    is_available=lambda: True,
    set_device=lambda device: this_thread().select(device),
    stream=stream,
)
