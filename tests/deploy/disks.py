"""Deployments with a disk tier on real Ray, and prompts whose place on it is known."""

import itertools

import kvcluster
from tests.builders import BLOCK, TINY_PAGE_BYTES, checked_load, eventually, saved_prompt
from tests.deploy.commands import KVCLUSTER, output_of, write_config

POOL_PAGES, BLOCKS = 64, 14
TOKENS = BLOCKS * BLOCK
_BURST = POOL_PAGES // BLOCKS
_seeds = itertools.count()
CRAWL = {"disk_write_rate": 1}
"""A shard writes one page, and then waits for over an hour."""


def config_in(folder, pool=None, **changes):
    sizes = {"size": POOL_PAGES * TINY_PAGE_BYTES, "disk_size": "8MiB"}
    settings = {
        "pool": sizes | {"device": "cpu", "disk_path": str(folder / "disk")} | (pool or {}),
        "cache": {"spill": False, "pull": "always"},  # so a page stays on the node that saved it
        "timeouts": {"index_s": 5, "call_s": 10},
    }
    return write_config(folder, **settings | changes)


def only_on(node):
    return {"node_labels": {"kvcluster/local-node": str(node)}}


class Deployment:
    """Runs `up` and `down` as a user does."""

    def __init__(self, ray_cluster, redis_url, folder, name):
        self.name, self.folder = name, folder
        self._redis_url, self._env = redis_url, ray_cluster.ray_variables

    def up(self, *flags, runner=output_of, **changes):
        config = config_in(self.folder, name=self.name, redis_url=self._redis_url, **changes)
        return runner(*KVCLUSTER, "up", config, *flags, env=self._env)

    def down(self):
        return output_of(*KVCLUSTER, "down", self.name, env=self._env)

    def connect(self):
        return kvcluster.connect(self.name, redis_url=self._redis_url)

    def shard_folder(self, node):
        return self.folder / "disk" / self.name / f"node{node}-shard0"


def shards(cluster):
    """By node."""
    return {shard["node"]: shard for shard in cluster.status()["shards"]}


def disk_of(cluster, node):
    return shards(cluster).get(node, {}).get("disk") or {}


def await_ready(cluster, *nodes):
    eventually(lambda: all(disk_of(cluster, node).get("state") == "ready" for node in nodes))


def saved(cluster, node, count=1):
    """No more than the pool holds."""
    with cluster.attach(f"saver-{node}", node=node) as worker:
        return [saved_prompt(worker, BLOCKS, seed=next(_seeds)) for _ in range(count)]


def written(cluster, nodes, count=1):
    """Returns so many prompts for each of the nodes, once they are on its disk."""
    await_ready(cluster, *nodes)
    prompts = {node: [] for node in nodes}
    before = {node: disk_of(cluster, node)["pages"] for node in nodes}

    def is_written(node):
        return disk_of(cluster, node)["pages"] == before[node] + BLOCKS * len(prompts[node])

    for start in range(0, count, _BURST):
        for node in nodes:
            prompts[node] += saved(cluster, node, min(_BURST, count - start))
        eventually(lambda: all(map(is_written, nodes)))
    return [prompts[node] for node in nodes]


def hits(cluster, node, prompts):
    """Returns the tokens that each loads there, having checked their bytes."""
    with cluster.attach(f"loader-{node}", node=node) as worker:
        return [checked_load(worker, *prompt) for prompt in prompts]


def assert_served(cluster, prompts, nodes=(0, 1)):
    for node in nodes:
        assert hits(cluster, node, prompts) == [TOKENS] * len(prompts)
