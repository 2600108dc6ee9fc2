"""A GPU shard's disk: written from either tier, and read by every transport."""

import pytest

from tests.builders import BLOCK, TINY_PAGE_BYTES, checked_load
from tests.cuda_double.test_pulls import TRANSPORTS
from tests.shard.disk.prompts import POOL_PAGES, only_on_disk, written


@pytest.fixture
def disk(tmp_path):
    return {"disk_path": tmp_path, "disk_size": "4MiB"}


@pytest.mark.parametrize("num_blocks", [6, 23], ids=["pool", "host"])
def test_what_either_tier_holds_is_written_and_served_after_a_restart(start, disk, num_blocks):
    with start(nodes=1, host_pages=64, disk=disk, name="kept") as first:
        [prompt] = written(first, first.engine(0), blocks=num_blocks)
    engine = start(nodes=1, disk=disk, name="kept").engine(0)
    assert checked_load(engine, *prompt) == num_blocks * BLOCK
    assert engine.pulled() == {"disk": num_blocks * TINY_PAGE_BYTES}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_peers_disk_is_read_by_the_transport_that_joins_the_two(start, disk, transport):
    shards = start(disk=disk, **TRANSPORTS[transport])
    a, b = shards.engine(0), shards.engine(1)
    if transport == "nccl":
        shards.link(a, b)
    before = b.pulled().get(transport, 0)
    [prompt] = only_on_disk(shards, a, blocks=POOL_PAGES)
    assert checked_load(b, *prompt) == POOL_PAGES * BLOCK
    assert b.pulled()[transport] - before == POOL_PAGES * TINY_PAGE_BYTES
