"""Prompts that lie on a shard's disk, and that shard's files."""

from pathlib import Path

from tests.builders import BLOCK, checked_load, eventually, saved_prompt

POOL_PAGES = 16
BLOCKS = 8
TOKENS = BLOCKS * BLOCK


def written(cluster, worker, count=1, blocks=BLOCKS):
    """Saves prompts no faster than the disk takes them."""
    prompts = []
    for seed in range(count):
        prompts.append(saved_prompt(worker, blocks, seed))
        cluster.settle()
    return prompts


def only_on_disk(cluster, worker, count=1, blocks=BLOCKS):
    prompts = written(cluster, worker, count, blocks)
    written(cluster, worker, 2 * POOL_PAGES // BLOCKS)
    for request, _ in prompts:
        assert {each.tier for each in cluster.lookup(request).holders} == {"disk"}
    return prompts


def hits(worker, prompts):
    return [checked_load(worker, *each) for each in prompts]


def disk_of(cluster, node=0):
    return cluster.shards[node].disk.stats()


def folder_of(cluster, node=0):
    return Path(disk_of(cluster, node).path)


def restarted_and_waiting(cluster, patched):
    """Restarts the only shard, whose slab is not admitted for as long as the patch lasts."""
    patched.setattr(cluster._roll_call, "notices", lambda *_, **__: {})
    cluster.stop(0)
    cluster.start(0)
    eventually(lambda: disk_of(cluster).state == "waiting")
    return cluster.shards[0]
