"""GPUs, the processes that use them, and each thread's current context."""

import contextlib
import threading
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

_local = threading.local()


class MisuseError(AssertionError):
    """Something that a real GPU would refuse, or that the design forbids."""


class Copy(NamedTuple):
    """One copy by the copy engine. Each end is a region's kind, or "pageable"."""

    source: str
    destination: str
    size: int


@dataclass(eq=False)
class Region:
    kind: str
    """On a GPU: "device", "mapped" or "array". On the host: "locked" or "pinned"."""
    start: int
    size: int
    gpu: int | None = None
    backing: object = None

    def overlaps(self, start, size):
        return self.start < start + size and start < self.start + self.size


class Machine:
    def __init__(self, num_gpus, kernels):
        self.uuids = [uuid.UUID(int=number + 1) for number in range(num_gpus)]
        self.kernels = kernels
        self.gpu_bytes = 80 << 30
        self.lockable_bytes = 1 << 40
        """How much each process may page-lock."""
        self.has_ipc = self.has_peer_access = True
        self.changed = threading.Condition()
        self.processes = []
        self.exports = {}
        self.joins = {}
        self.misuses = []
        """The product turns most errors into misses, so each misuse is also kept here."""

    def gpu_name(self, ordinal):
        return f"GPU-{self.uuids[ordinal]}"

    def process(self, name, gpu):
        self.processes.append(Process(self, name, gpu))
        return self.processes[-1]

    def held(self):
        """Describes all that must be given back by hand, and has not been."""
        return [f"{each.name}: {what}" for each in self.processes for what in each.held()]

    def check(self):
        assert not self.misuses, self.misuses
        waiting = [each.name for each in self.processes if each.has_queued_work()]
        assert not waiting, f"work was never synchronised in {waiting}"


class Process:
    def __init__(self, machine, name, gpu):
        self.machine = machine
        self.name = name
        self.gpu = gpu
        self.contexts = set()
        self.regions = {}
        self.queues = {}
        """By the stream's handle, or by `("default", gpu)`."""
        self.communicators = set()
        self.copies = []
        self.launches = []

    @contextlib.contextmanager
    def new_thread(self):
        """Runs the block as a thread of this process that has made no CUDA call yet."""
        outer, _local.thread = running_thread(), Thread(self)
        try:
            yield
        finally:
            _local.thread = outer

    def misuse(self, message):
        message = f"{self.name} {message} (on {threading.current_thread().name})"
        self.machine.misuses.append(message)
        return MisuseError(message)

    def open_context(self, gpu):
        self.contexts.add(gpu)
        if gpu != self.gpu:
            raise self.misuse(f"opened a context on GPU {gpu}, and its own is {self.gpu}")

    def add(self, region):
        self.regions[region.start] = region
        return region

    def region_of(self, start, size):
        """Returns the one region that holds these bytes, or None for pageable host memory."""
        for process in self.machine.processes:
            for region in list(process.regions.values()):
                if not region.overlaps(start, size):
                    continue
                if process is not self:
                    raise self.misuse(f"used an address in {process.name}")
                if start < region.start or start + size > region.start + region.size:
                    raise self.misuse(f"crossed the edge of a {region.kind} region")
                return region
        return None

    def require_on_gpu(self, start, size, user):
        region = self.region_of(start, size)
        if region is None or region.gpu is None:
            raise self.misuse(f"gave {user} host memory")
        return region

    def bytes_of(self, kind):
        return sum(each.size for each in list(self.regions.values()) if each.kind == kind)

    def has_queued_work(self):
        return any(queue.waiting for queue in list(self.queues.values()))

    def held(self):
        kinds = [kind for kind in ("device", "mapped", "locked") if self.bytes_of(kind)]
        held = [f"{self.bytes_of(kind)} {kind} bytes" for kind in kinds]
        return held + ["a communicator"] * len(self.communicators)


@dataclass
class Thread:
    process: Process
    gpu: int | None = None
    """The GPU of its current context."""
    cupy_streams: list = field(default_factory=list)
    torch_stream: object = None
    nccl_group: list | None = None

    def select(self, gpu):
        """Since CUDA 12, selecting a GPU opens a context on it."""
        self.gpu = gpu
        self.process.open_context(gpu)

    def context(self):
        """Returns the GPU that a runtime call uses. A thread that has selected none gets GPU 0."""
        if self.gpu is None:
            self.select(0)
        return self.gpu


def running_thread():
    return getattr(_local, "thread", None)


def this_thread():
    if (thread := running_thread()) is None:
        raise MisuseError("CUDA was called outside any of the machine's processes")
    return thread
