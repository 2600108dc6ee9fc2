"""In-process shards on the double. Each shard and each engine stands for a process."""

import contextlib

from kvcluster.errors import UnavailableError
from kvcluster.protocol.records import Placement
from kvcluster.shard.shard import Shard
from tests.builders import BLOCK, eventually, fresh_request
from tests.cuda_double import torch_cuda
from tests.in_process import InProcessCluster


class Engine:
    """A `Worker`, each of whose methods runs on a new thread of the engine's process."""

    def __init__(self, process, worker):
        self.process = process
        self._worker = worker

    def __getattr__(self, name):
        found = getattr(self._worker, name)
        return self.process.new_thread()(found) if callable(found) else found

    @contextlib.contextmanager
    def thread(self):
        """Gives the worker itself, for calls that return a block or a hit."""
        with self.process.new_thread():
            yield self._worker

    def pulled(self):
        """Returns its bytes by source, apart from those that were in its shard's pool."""
        counted = ((*name.partition("."), count) for name, count in self.stats().items())
        return {source: count for what, _, source, count in counted if what == "pulled_bytes"}


class GpuCluster(InProcessCluster):
    """Shard `n` is on GPU `first_gpu + n`. By default GPU 0 is foreign to every process."""

    def __init__(self, machine, redis_url, first_gpu=1, **options):
        self.machine = machine
        self.processes = {}
        self._first_gpu = first_gpu
        self._engines = []
        super().__init__(redis_url, **options)

    def start(self, node, fences=None):
        gpu = self._first_gpu + node
        placement = Placement(
            node=node,
            node_id=f"{0 if self._one_node else node:08x}",
            slot=0,
            gpu=self.machine.gpu_name(gpu),
            is_local=True,
        )
        self.processes[node] = self.machine.process(f"shard {node}", gpu)
        arguments = "127.0.0.1", "", self._find_peer, fences
        with self.processes[node].new_thread():
            self.shards[node] = shard = Shard(self.config, placement, *arguments)
        with self.processes[node].new_thread():
            shard.adopt(self.geometry)
        eventually(lambda: shard.publisher.failure is None)

    def stop(self, node):
        with self.processes[node].new_thread():
            super().stop(node)

    def engine(self, node, name=None, **options):
        """Starts an engine on that shard's GPU. It finds its shard by that GPU alone."""
        process = self.machine.process(f"engine {node}", self._first_gpu + node)
        with process.new_thread():
            torch_cuda.cuda.set_device(process.gpu)
            self._engines.append(Engine(process, self.attach(name or f"engine-{node}", **options)))
        return self._engines[-1]

    def link(self, owner, puller):
        """Pulls small prompts until one comes over NCCL. The first take TCP while it joins."""

        def pull():
            request = fresh_request(BLOCK + 1)
            owner.save(request, owner.empty_kv(BLOCK), tokens=BLOCK)
            assert puller.load(request, puller.empty_kv(BLOCK)) == BLOCK
            return "nccl" in puller.pulled()

        eventually(pull)

    def _call(self, node, method, *arguments):
        """A peer's call arrives on a thread of the shard that it is for."""
        if node not in self.processes:
            raise UnavailableError("the actor is dead")
        with self.processes[node].new_thread():
            return super()._call(node, method, *arguments)

    def _stop_all(self):
        while self._engines:
            self._engines.pop().close()
        super()._stop_all()
