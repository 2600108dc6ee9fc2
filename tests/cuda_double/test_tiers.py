"""A GPU engine and its own shard."""

import pytest
import torch

from kvcluster import PagedKV
from kvcluster.errors import PoolError
from kvcluster.memory import page_locks
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    checked_load,
    eventually,
    fresh_request,
    kv_bytes,
    random_kv,
    saved_prompt,
)
from tests.copy.layouts import LAYOUTS, engine_plane
from tests.cuda_double import torch_cuda
from tests.in_process import room_for

IN_EITHER_TIER = pytest.mark.parametrize("num_blocks", [6, 23], ids=["pool", "host"])


def bytes_copied(process, source, destination):
    ends = source, destination
    return sum(each.size for each in process.copies if (each.source, each.destination) == ends)


def locked_engine(shards):
    """Returns an engine that has page-locked its host tier, with no copies recorded."""
    engine = shards.engine(0)
    engine.load(fresh_request(BLOCK + 1), engine.empty_kv(BLOCK))
    eventually(lambda: engine.process.bytes_of("locked") == shards.config.pool.host_size)
    return engine


def test_a_save_and_a_load_in_the_pool_are_one_kernel_each(start):
    engine = start(nodes=1).engine(0)
    assert checked_load(engine, *saved_prompt(engine, 12)) == 12 * BLOCK
    assert engine.process.launches == ["copy_pages_16"] * 2
    assert (engine.process.copies, engine.pulled()) == ([], {})


def test_an_engine_page_locks_the_host_tier_only_after_its_first_request(start):
    shards = start(nodes=1, host_pages=64)
    engine = shards.engine(0)
    eventually(lambda: shards.shards[0].describe().ranks)
    assert shards.processes[0].bytes_of("locked") == room_for(64)
    assert engine.process.bytes_of("locked") == 0
    saved_prompt(engine, 1)
    eventually(lambda: engine.process.bytes_of("locked") == room_for(64))


def test_the_copy_engine_writes_and_reads_the_host_tier_in_place(start):
    shards = start(nodes=1, host_pages=64)
    engine, size = locked_engine(shards), 43 * TINY_PAGE_BYTES
    assert checked_load(engine, *saved_prompt(engine, 43)) == 43 * BLOCK
    assert bytes_copied(engine.process, "device", "locked") == size
    assert bytes_copied(engine.process, "locked", "device") == size
    assert engine.pulled() == {"host": size}
    assert engine.process.bytes_of("device") == 5 * TINY_PAGE_BYTES
    assert (shards.tiers(0)[0].num_pages, shards.processes[0].copies) == (0, [])


def test_a_host_tier_that_an_engine_can_lock_only_in_part_still_serves(start, machine, caplog):
    engine = start(nodes=1, host_pages=64).engine(0)
    machine.lockable_bytes = room_for(30)
    saved_prompt(engine, 1)
    eventually(lambda: any(each.name == page_locks.__name__ for each in caplog.records))
    assert checked_load(engine, *saved_prompt(engine, 60)) == 60 * BLOCK
    assert {each.source for each in engine.process.copies} == {"device", "locked", "pageable"}


def test_a_shard_that_cannot_lock_its_host_tier_is_refused(start, machine):
    machine.lockable_bytes = room_for(30)
    with pytest.raises(PoolError, match="cannot page-lock a host tier"):
        start(nodes=0, host_pages=64).start(0)


def test_a_pool_that_leaves_no_room_for_links_is_refused(start, machine):
    machine.gpu_bytes = 1 << 30
    with pytest.raises(PoolError, match=r"does not fit on GPU-.*1 GiB free"):
        start(nodes=0).start(0)


@IN_EITHER_TIER
def test_layers_are_saved_and_loaded_one_by_one(start, num_blocks):
    engine, tokens = locked_engine(start(nodes=1, host_pages=64)), num_blocks * BLOCK
    request, kv = fresh_request(tokens + 1), random_kv(engine, tokens)
    with engine.thread() as worker:
        with worker.save_layers(request) as saving:
            for layer in (1, 0):
                saving.write(layer, kv[layer])
        with worker.hold(request) as hit:
            load = hit.read_layers(loaded := hit.empty_kv())
            for layer in (0, 1):
                assert load.wait(layer)
                assert kv_bytes([loaded[layer]], tokens) == kv_bytes([kv[layer]], tokens)
    in_host_tier = num_blocks * TINY_PAGE_BYTES * (num_blocks > 16)
    assert bytes_copied(engine.process, "locked", "device") == in_host_tier


@IN_EITHER_TIER
def test_a_save_follows_the_work_on_the_engines_stream(start, num_blocks):
    engine, tokens = start(nodes=1, host_pages=64).engine(0), num_blocks * BLOCK
    request, kv = fresh_request(tokens + 1), engine.empty_kv(tokens)
    with engine.thread() as worker:
        torch_cuda.cuda.set_device(engine.process.gpu)
        with torch_cuda.stream(torch_cuda.Stream(engine.process.gpu)):
            torch_cuda.queue_engine_work(lambda: kv[1][1].fill_(7))
            assert worker.save(request, kv) == tokens
    assert kv[1][1].eq(7).all()
    assert checked_load(engine, request, kv) == tokens


@IN_EITHER_TIER
def test_a_layer_wise_load_follows_the_work_that_the_engine_had_queued(start, num_blocks):
    engine, tokens = start(nodes=1, host_pages=64).engine(0), num_blocks * BLOCK
    request, kv = saved_prompt(engine, num_blocks)
    with engine.thread() as worker, worker.hold(request) as hit:
        loaded = hit.empty_kv()
        torch_cuda.queue_engine_work(lambda: loaded[0][0].zero_())
        assert hit.read_layers(loaded).wait(1)
        torch_cuda.current_stream(engine.process.gpu).synchronize()
    assert kv_bytes(loaded, tokens) == kv_bytes(kv, tokens)


@IN_EITHER_TIER
@pytest.mark.parametrize("layout", [*LAYOUTS, "strided_last", "on the host"])
def test_a_paged_cache_changes_only_in_the_blocks_that_are_loaded(start, layout, num_blocks):
    engine = start(nodes=1, host_pages=64).engine(0)

    def plane(seed):
        name = "token_major" if layout == "on the host" else layout
        view, raw = engine_plane(name, (50, BLOCK, 2, 8), torch.int16, seed)
        if layout != "on the host":
            with engine.thread():
                raw = torch_cuda.empty(raw.shape, dtype=raw.dtype, device="cuda:1").copy_(raw)
        return raw.view(torch.int16).as_strided(view.shape, view.stride(), view.storage_offset())

    planes, request = [plane(seed) for seed in range(4)], fresh_request(num_blocks * BLOCK + 1)
    layers = [[each.view(torch.bfloat16) for each in pair] for pair in (planes[:2], planes[2:])]
    sources, targets = [list(range(last, 0, -2))[:num_blocks] for last in (49, 48)]
    expected = [each.clone() for each in planes]
    for each in expected:
        each[targets] = each[sources]

    assert engine.save(request, PagedKV(layers, sources)) == num_blocks * BLOCK
    assert engine.load(request, PagedKV(layers, targets)) == num_blocks * BLOCK
    assert all(map(torch.equal, planes, expected))


def test_pages_are_offloaded_and_prefetched_by_the_shards_copy_engine(start):
    shards = start(nodes=1, host_pages=64)
    engine, shard = shards.engine(0), shards.processes[0]
    prompts = [saved_prompt(engine, 8, seed) for seed in range(6)]
    assert [checked_load(engine, *each) for each in prompts] == [8 * BLOCK] * 6
    assert bytes_copied(shard, "device", "locked") >= 32 * TINY_PAGE_BYTES

    before = engine.pulled()
    assert shards.prefetch(prompts[0][0], engine.name)
    moved = before["host"] + 8 * TINY_PAGE_BYTES
    eventually(lambda: shards.counters(0)["promoted_bytes"] == moved)
    assert bytes_copied(shard, "locked", "device") == 8 * TINY_PAGE_BYTES
    assert checked_load(engine, *prompts[0]) == 8 * BLOCK
    assert engine.pulled() == before


def test_an_idle_engine_lets_a_dead_shards_memory_go_and_maps_its_successors(start):
    shards = start(nodes=1, host_pages=64, timeouts={"index_s": 1})
    engine = locked_engine(shards)
    mapped_bytes = engine.process.bytes_of("mapped")
    shards.stop(0)
    eventually(lambda: not engine.process.held())
    shards.start(0)
    eventually(lambda: checked_load(engine, *saved_prompt(engine, 30)) == 30 * BLOCK)
    eventually(lambda: engine.process.bytes_of("locked") == room_for(64))
    assert engine.process.bytes_of("mapped") == mapped_bytes


@IN_EITHER_TIER
def test_an_engine_that_cannot_map_the_pool_copies_through_its_shard(start, machine, num_blocks):
    machine.has_ipc = False
    engine = start(nodes=1, host_pages=64).engine(0)
    assert checked_load(engine, *saved_prompt(engine, num_blocks)) == num_blocks * BLOCK
    assert engine.process.bytes_of("mapped") == 0
