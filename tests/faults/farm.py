"""A deployment on three real Ray nodes, and the means to break it."""

import contextlib
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil
import redis

import kvcluster
from benchmarks.soak_faults import listening_on, shard_records
from kvcluster.deploy.local import LocalCluster
from tests.builders import BLOCK, eventually, fresh_request, kv_bytes, random_kv
from tests.deploy.commands import KVCLUSTER, output_of, write_config
from tests.faults import traps
from tests.redis_process import RedisProcess

PASSWORD = "hunter2"
POOL_PAGES = 2046
TIMEOUTS = {"index_s": 1, "heartbeat_s": 0.5, "pull_s": 2.5, "lease_s": 3}
_seeds = itertools.count()


class Saved:
    """A new prompt, with bytes of its own."""

    def __init__(self, worker, num_pages=4):
        self.tokens = num_pages * BLOCK
        self.request = fresh_request(self.tokens + 1)
        self.kv = random_kv(worker, self.tokens, next(_seeds))

    @classmethod
    def at(cls, worker, num_pages=4):
        saved = cls(worker, num_pages)
        eventually(lambda: worker.save(saved.request, saved.kv) == saved.tokens)
        return saved

    def load(self, worker):
        """The tokens loaded, whose bytes it has checked."""
        loaded = worker.empty_kv(self.tokens)
        num_tokens = worker.load(self.request, loaded)
        assert kv_bytes(loaded, num_tokens) == kv_bytes(self.kv, num_tokens)
        return num_tokens

    def hits(self, worker):
        return self.load(worker) == self.tokens


class Farm:
    """The job that deployed it has exited. `a`, `b` and `c` are workers, one on each node."""

    def __init__(self, stack, folder, device):
        self.device = device
        self.redis = stack.enter_context(RedisProcess(folder, "--requirepass", PASSWORD))
        url = self.redis.url.replace("//", f"//:{PASSWORD}@")
        self.admin = stack.enter_context(redis.Redis.from_url(url))
        self.ray = LocalCluster(3, None, None, dashboard=False)
        stack.callback(self.ray.close)
        self.driver = stack.enter_context(
            ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), traps.join, (self.ray.ray_variables,)
            )
        )
        config = write_config(
            folder,
            name=traps.DEPLOYMENT,
            redis_url=url,
            pool={"size": "4MiB", "device": device},
            placement={"shards_per_node": 2},
            cache={"spill": False},  # so that a page which is evicted is gone
            timeouts=TIMEOUTS,
        )
        output_of(*KVCLUSTER, "up", config, env=self.ray.ray_variables)
        self.cluster = stack.enter_context(kvcluster.connect(redis_url=url))
        self.records = {shard.name: shard for shard in shard_records(self.cluster)}
        self.a, self.b, self.c = (self.cluster.attach(f"w{n}", node=n, shard=0) for n in range(3))

    def process(self, worker):
        """That of its shard."""
        return listening_on(self.records[worker.shard].socket)

    def actor_name(self, worker):
        return self.records[worker.shard].placement.actor_name

    def trap(self, worker, target, action, argument=None, skip=0):
        name = self.actor_name(worker)
        self.driver.submit(traps.set_trap, name, target, action, argument, skip).result()

    def window_share(self, worker):
        return self.driver.submit(traps.window_share, self.actor_name(worker)).result()

    def shard(self, worker):
        (found,) = (s for s in self.cluster.status()["shards"] if s["name"] == worker.shard)
        return found

    def settle(self):
        """Waits until every pair serves again, and no shard holds a lease or a stray slot."""
        for owner, puller in itertools.permutations((self.a, self.b, self.c), 2):
            eventually(lambda: Saved.at(owner).hits(puller))  # noqa: B023
        eventually(self._is_at_rest)

    def link(self, owner, puller):
        """Waits until the pair uses the transport between nodes, which takes NCCL a moment."""
        counter = f"pulled_bytes.{'nccl' if self.device == 'cuda' else 'tcp'}"
        before = puller.stats().get(counter, 0)
        eventually(lambda: Saved.at(owner).hits(puller) and puller.stats().get(counter, 0) > before)

    def logs(self):
        files = self.ray.scratch.glob("ray/session_latest/logs/**/*")
        return b"".join(each.read_bytes() for each in files if each.is_file())

    def _is_at_rest(self):
        shards = self.cluster.status()["shards"]
        return len(shards) == len(self.records) and not any(
            each["leases"] or each["used_bytes"] != sum(each["sub_pools"].values())
            for each in shards
        )


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def kill(process):
    process.kill()
    eventually(lambda: not process.is_running())
