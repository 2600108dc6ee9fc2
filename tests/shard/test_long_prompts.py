"""No hit and no save is limited by the pool's size."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcluster import PagedKV, Rank
from kvcluster.client.adapters import ClusterControls
from kvcluster.copy import engine_copy
from kvcluster.errors import DeviceStuckError, UnavailableError
from kvcluster.shard import loader
from kvcluster.store.invalidation import Selector, name_digest
from kvcluster.transport.tcp.client import TcpTransport
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    checked_load,
    eventually,
    fresh_request,
    full,
    kv_bytes,
    mla,
    model_with,
    random_kv,
    recurrent,
    saved_prompt,
    tiny_model,
)
from tests.in_process import room_for, starting

HYBRID = model_with(full(0, 1), recurrent(2))


@pytest.fixture
def start(redis_server):
    """Every test must leave no lease, and no slot of a window, behind."""
    started = []

    def is_idle(shards, node):
        return not (shards.leases(node) or shards.shards[node].contents.media.windows[0].used_bytes)

    with starting(redis_server.url) as start:
        yield lambda **options: started.append(start(**options)) or started[-1]
        eventually(lambda: all(is_idle(each, node) for each in started for node in each.shards))


@pytest.fixture
def streaming(start):
    """Node 0 has a prompt of 64 blocks, which is eight times a pool."""
    shards = start(nodes=3, pool_bytes=room_for(8), host_bytes=room_for(80))
    a, b, c = (shards.attach(name, node=node) for node, name in enumerate("abc"))
    return shards, b, c, saved_prompt(a, 64)


def during_the_first_copy(monkeypatch, action):
    pending, copy = [action], engine_copy.copy_pages

    def interrupted(*arguments, **options):
        copy(*arguments, **options)
        if pending:
            pending.pop()()

    monkeypatch.setattr(engine_copy, "copy_pages", interrupted)


def hybrid_prompt(worker, num_tokens):
    request, kv = fresh_request(num_tokens + 1), random_kv(worker, num_tokens)
    return request, kv, worker.save(request, kv, tokens=num_tokens)


def test_a_prompt_of_eight_pools_is_saved_and_loaded_whole_four_at_a_time(start):
    model = tiny_model(num_hidden_layers=16)  # 32,768 tokens take 32 MiB
    shards = start(model=model, pool_bytes=4 << 20, host_bytes=256 << 20)
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    prompts = [saved_prompt(a, 2048, seed) for seed in range(4)]
    assert a.stats()["saved_tokens"] == 4 * 32_768
    with ThreadPoolExecutor(4) as threads:
        for worker in (a, b):
            loads = [threads.submit(checked_load, worker, *each) for each in prompts]
            assert [each.result() for each in loads] == [32_768] * 4
    assert (a.stats()["pulled_bytes.host"], b.stats()["pulled_bytes.tcp"]) == (128 << 20,) * 2


@pytest.mark.parametrize("one_node", [False, True])
def test_what_a_lookup_promises_is_loaded_though_half_of_it_fits(start, one_node):
    shards = start(pool_bytes=room_for(20), host_bytes=room_for(40), one_node=one_node)
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    request, kv = saved_prompt(a, 40)
    assert ClusterControls(shards).confirm(request, "b", "v1", 1000).tokens == 640
    expected = {"mapped" if one_node else "tcp": 40 * TINY_PAGE_BYTES}
    with b.hold(request, max_tokens=640) as hit:
        assert (hit.tokens, hit.pulled_bytes) == (640, expected)
        assert (hit.read(loaded := hit.empty_kv()), hit.pulled_bytes) == (640, expected)
    assert kv_bytes(loaded, 640) == kv_bytes(kv, 640)


def test_a_long_hybrid_hit_is_whole_beside_pins_and_evicts_nothing(start):
    shards = start(model=HYBRID, pool_bytes=room_for(1400))
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    request, kv, num_saved = hybrid_prompt(a, 20_480)
    pinned, other = (hybrid_prompt(b, 680 * BLOCK)[0] for _ in range(2))
    assert (num_saved, shards.pin(pinned, 600)) == (20_480, 680 * BLOCK)
    assert checked_load(b, request, kv) == 20_480
    assert (shards.counters(1)["evictions"], shards.lookup(other).tokens) == (0, 680 * BLOCK)
    shards.pin(pinned, 0)


def test_a_hybrid_save_larger_than_all_tiers_evicts_nothing(start):
    shards = start(nodes=1, model=HYBRID, pool_bytes=room_for(8), host_bytes=room_for(16))
    a = shards.attach("a")
    request, kv, _ = hybrid_prompt(a, 4 * BLOCK)
    assert hybrid_prompt(a, 100 * BLOCK)[2] == 0
    assert a.stats()["dropped_tokens"] == 100 * BLOCK
    assert [tier.num_evictions for tier in shards.tiers(0)] == [0, 0]
    assert checked_load(a, request, kv) == 4 * BLOCK


def test_a_paged_hybrid_save_larger_than_all_tiers_keeps_a_loadable_prefix(start):
    shards = start(nodes=1, model=HYBRID, pool_bytes=room_for(8), host_bytes=room_for(16))
    a, request = shards.attach("a"), fresh_request(100 * BLOCK + 1)
    *attention, states = random_kv(a, 100 * BLOCK)
    layers = [[each.unflatten(0, (100, BLOCK)) for each in layer] for layer in attention]
    slots = [each.expand(3, *each.shape).contiguous() for each in states]
    state_ids = [{9: 0, 19: 1, 99: 2}.get(block) for block in range(100)]
    assert a.save(request, PagedKV([*layers, slots], [range(100), state_ids])) == 20 * BLOCK
    assert checked_load(a, request, [*attention, states]) == 20 * BLOCK


def test_a_plain_save_larger_than_all_tiers_keeps_as_much_as_they_hold(start):
    a = start(nodes=1, pool_bytes=room_for(8), host_bytes=room_for(16)).attach("a")
    assert checked_load(a, *saved_prompt(a, 100)) == 24 * BLOCK


def test_ranks_with_the_same_bytes_stream_each_others_share(start):
    shards = start(model=model_with(mla(0, 1)), pool_bytes=32 << 10, tensor_parallel=2)
    ranks = [shards.attach("a", node=n, rank=Rank(tp=2, tp_rank=n)) for n in range(2)]
    request, kv = saved_prompt(ranks[0], 32)  # each pool has room for its half and no more
    ranks[1].save(request, kv)
    assert [checked_load(rank, request, kv) for rank in ranks] == [32 * BLOCK] * 2


def test_hits_that_are_only_held_keep_no_other_from_the_window(streaming):
    _, b, _, (request, kv) = streaming
    with contextlib.ExitStack() as stack:
        for hit in reversed([stack.enter_context(b.hold(request)) for _ in range(12)]):
            assert hit.read(loaded := hit.empty_kv()) == 1024
            assert kv_bytes(loaded, 1024) == kv_bytes(kv, 1024)


def test_more_loads_than_the_window_has_slots_are_all_whole(streaming):
    _, b, _, prompt = streaming
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda _: checked_load(b, *prompt), range(16))) == [1024] * 16


def test_only_the_blocks_that_the_engine_wants_are_streamed(streaming):
    _, b, _, (request, kv) = streaming
    with b.hold(request) as hit:
        loaded = b.empty_kv(50 * BLOCK)
        assert hit.read(loaded, start=40 * BLOCK) == 50 * BLOCK
    assert hit.pulled_bytes == {"tcp": 10 * TINY_PAGE_BYTES}
    assert not loaded[0][0][: 40 * BLOCK].any()
    tails = ([[each[40 * BLOCK :] for each in layer] for layer in which] for which in (loaded, kv))
    assert kv_bytes(next(tails), 10 * BLOCK) == kv_bytes(next(tails), 10 * BLOCK)


def test_a_layer_wise_load_streams_what_its_shard_lacks(streaming):
    _, b, _, (request, kv) = streaming
    b.save(request, [[each[: 4 * BLOCK] for each in layer] for layer in kv])
    with b.hold(request) as hit:
        assert hit.read_layers(loaded := hit.empty_kv()).wait(1)
    assert kv_bytes(loaded, 1024) == kv_bytes(kv, 1024)


@pytest.mark.parametrize("has_twin", [False, True])
def test_an_owner_that_dies_in_mid_stream_is_replaced_if_it_can_be(
    streaming, monkeypatch, has_twin
):
    shards, b, c, (request, kv) = streaming
    if has_twin:  # behind a slow link, so that the stream begins at node 0
        c.save(request, kv)
        shards.shards[1]._speeds.observe("node2", 1 << 20, 1000.0)
    during_the_first_copy(monkeypatch, lambda: shards.stop(0))
    assert checked_load(b, request, kv) == (1024 if has_twin else 0)
    assert any(name.startswith("failed_pulls.") for name in shards.counters(1))
    assert any(name.startswith("failed_pulls.") for name in b.stats()) != has_twin


@pytest.mark.parametrize("node", [0, 1], ids=["at the owner", "here"])
def test_an_invalidation_in_mid_stream_voids_the_whole_load(streaming, monkeypatch, node):
    shards, b, _, (request, kv) = streaming
    selector = Selector(salt=name_digest(request.salt))
    during_the_first_copy(monkeypatch, lambda: shards.shards[node].invalidate(selector, b"", 0))
    assert checked_load(b, request, kv) == 0


def test_an_invalidation_during_the_last_copy_voids_it_too(start, monkeypatch):
    shards = start(pool_bytes=room_for(2))
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    (request, kv), (busy, _) = saved_prompt(a, 1), saved_prompt(b, 2)
    during_the_first_copy(monkeypatch, lambda: shards.invalidate(salt=request.salt))
    with b.hold(busy):
        assert checked_load(b, request, kv) == 0
    assert b.stats()["failed_loads.lease"] == 1


def test_an_owners_lease_that_has_expired_is_taken_again(streaming):
    shards, b, _, (request, kv) = streaming
    with b.hold(request) as hit:
        leases = shards.shards[0]._leases
        leases.end(*leases._tickets)
        assert hit.read(loaded := hit.empty_kv()) == 1024
    assert kv_bytes(loaded, 1024) == kv_bytes(kv, 1024)


def test_a_read_that_was_interrupted_cannot_be_taken_up_again(streaming, monkeypatch):
    _, b, _, (request, _) = streaming

    def interrupt():
        raise KeyboardInterrupt

    during_the_first_copy(monkeypatch, interrupt)
    with b.hold(request) as hit:
        with pytest.raises(KeyboardInterrupt):
            hit.read(hit.empty_kv())
        assert hit.read(hit.empty_kv()) == 0


def test_a_held_hit_outlasts_a_failed_lookup_at_its_owner(streaming):
    shards, b, _, (request, _) = streaming

    def time_out(*_):
        raise UnavailableError("it did not answer in time")

    with b.hold(request) as hit:
        shards.before_peer_call = time_out
        assert ClusterControls(shards).confirm(request, "b", "v1", 2000).tokens == 0
        assert hit.read(hit.empty_kv()) == 1024


def test_a_window_whose_slots_are_all_stuck_gives_misses_and_no_hang(redis_server, monkeypatch):
    def stick(*_):
        raise DeviceStuckError("the device did not stop", "stuck")

    with starting(redis_server.url) as start:
        shards = start(pool_bytes=room_for(2), host_bytes=room_for(16))
        prompt, b = saved_prompt(shards.attach("a", node=0), 8), shards.attach("b", node=1)
        with monkeypatch.context() as patch:
            patch.setattr(TcpTransport, "read", stick)
            assert [checked_load(b, *prompt) for _ in range(4)] == [0] * 4
        assert (checked_load(b, *prompt), b.stats()["failed_pulls.stuck"]) == (0, 5)


def test_a_load_does_not_wait_out_its_deadline_behind_a_prefetch(start, monkeypatch):
    timeouts = {"pull_s": 6, "lease_s": 120}
    shards = start(pool_bytes=room_for(8), host_bytes=room_for(80), timeouts=timeouts)
    (request, kv), b = saved_prompt(shards.attach("a", node=0), 64), shards.attach("b", node=1)
    monkeypatch.setattr(loader, "_PREFETCH_BYTES", 16 * TINY_PAGE_BYTES)
    pieces, resume, read = [], threading.Event(), TcpTransport.read

    def stall_the_third_piece(transport, transfer):
        if threading.current_thread().name.startswith("kvcluster-prefetch"):
            pieces.append(len(transfer.pages))
            assert len(pieces) != 3 or resume.wait(60)
        return read(transport, transfer)

    monkeypatch.setattr(TcpTransport, "read", stall_the_third_piece)
    shards.prefetch(request, "b")
    eventually(lambda: len(pieces) == 3)
    assert (checked_load(b, request, kv), pieces) == (1024, [16] * 3)
    assert b.stats()["pulled_bytes.host"] == b.stats()["pulled_bytes.tcp"] == 32 * TINY_PAGE_BYTES
    resume.set()


def test_a_prefetch_that_no_tier_has_room_for_evicts_nothing(start):
    shards = start(model=HYBRID, pool_bytes=room_for(8), host_bytes=room_for(60))
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    long, busy = hybrid_prompt(a, 55 * BLOCK)[0], hybrid_prompt(b, 20 * BLOCK)[0]
    hybrid_prompt(b, 20 * BLOCK)
    with b.hold(busy):
        shards.prefetch(long, "b")
        eventually(lambda: shards.counters(1).get("prefetches"))
    assert [tier.num_evictions for tier in shards.tiers(1)] == [0, 0]
    assert "prefetched_bytes" not in shards.counters(1)
