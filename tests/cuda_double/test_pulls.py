"""Pages between GPU shards."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcluster import Rank
from kvcluster.copy import gpu_copy
from kvcluster.errors import TransferError
from tests.builders import (
    BLOCK,
    TINY_PAGE_BYTES,
    checked_load,
    eventually,
    fresh_request,
    full,
    kv_bytes,
    model_with,
    random_kv,
    recurrent,
    saved_prompt,
    windowed,
)
from tests.slicing import share_of, whole_kv

TRANSPORTS = {"mapped": {"one_node": True}, "nccl": {}, "tcp": {"transfer": {"nccl": False}}}


@pytest.fixture
def pair(start):
    """Starts two shards that pull by that transport, and an engine on each."""

    def pair(transport, **options):
        shards = start(**TRANSPORTS[transport], **options)
        a, b = shards.engine(0), shards.engine(1)
        if transport == "nccl":
            shards.link(a, b)
        return shards, a, b

    return pair


def pull(engine, request, kv):
    """Loads the whole prompt, checks its bytes, and returns the pages by transport."""
    with engine.thread() as worker, worker.hold(request) as hit:
        loaded = hit.empty_kv()
        assert hit.read(loaded) == len(request.tokens) - 1
    assert kv_bytes(loaded, None) == kv_bytes(kv, None)
    return {name: size / TINY_PAGE_BYTES for name, size in hit.pulled_bytes.items()}


def ends_of_copies(process):
    return {(each.source, each.destination) for each in process.copies}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_hit_in_a_peers_pool_is_pulled_into_ours(pair, transport):
    shards, a, b = pair(transport, pages=64)
    for owner, puller, seed in ((a, b, 1), (b, a, 2)):
        prompt = saved_prompt(owner, 11, seed)
        assert pull(puller, *prompt) == {transport: 11}
        assert pull(puller, *prompt) == {}
    if transport == "mapped":
        assert ends_of_copies(shards.processes[1]) == {("mapped", "device")}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_hit_in_a_peers_host_tier_is_pulled_into_our_pool(pair, transport):
    shards, a, b = pair(transport, host_pages=128)
    prompt = saved_prompt(a, 11, seed=1)
    for seed in range(2, 6):
        saved_prompt(a, 8, seed)
    assert pull(a, *prompt) == {"host": 11}
    assert pull(b, *prompt) == {transport: 11}
    assert pull(b, *prompt) == {}
    assert (("locked", "device") in ends_of_copies(shards.processes[0])) == (transport == "nccl")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_hit_larger_than_the_pool_streams_through_the_gpu_window(pair, transport):
    shards, a, b = pair(transport, host_pages=128)
    prompt, held = saved_prompt(a, 101, seed=1), shards.tiers(1)[0].num_pages
    assert pull(b, *prompt) == {transport: 101}
    assert shards.tiers(1)[0].num_pages == held
    assert b.process.copies == []  # its kernel has read the window where it is


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_streamed_hit_lands_layer_by_layer(pair, transport):
    _, a, b = pair(transport, host_pages=128)
    request, kv = saved_prompt(a, 40, seed=1)
    with b.thread() as worker, worker.hold(request) as hit:
        loaded = hit.empty_kv()
        assert hit.read_layers(loaded).wait(1)
    assert kv_bytes(loaded, None) == kv_bytes(kv, None)
    assert hit.pulled_bytes == {transport: 40 * TINY_PAGE_BYTES}


def test_a_scattered_hit_crosses_nccl_in_several_groups(pair, monkeypatch):
    monkeypatch.setattr("kvcluster.transport.nccl.cupy_fabric._PIECES_PER_GROUP", 2)
    _, a, b = pair("nccl", pages=64)
    request, kv = fresh_request(13 * BLOCK + 1), random_kv(a, 13 * BLOCK, seed=99)
    for blocks in range(1, 14):
        a.save(request, kv, tokens=blocks * BLOCK)
        saved_prompt(a, 1, blocks)
    assert pull(b, request, kv) == {"nccl": 13}


def test_spills_go_from_one_host_tier_to_another_over_nccl(pair):
    shards, a, b = pair("nccl", host_pages=48, cache={"spill": True, "eviction": "lru"})
    prompts = [saved_prompt(a, 20, seed) for seed in (1, 2)]
    eventually(lambda: shards.counters(1).get("taken_bytes"))
    shards.drain(node=0)
    # Over TCP, pages between two host tiers would never enter the GPU.
    from_ring = [each for each in shards.processes[1].copies if each[:2] == ("device", "locked")]
    assert sum(each.size for each in from_ring) >= 40 * TINY_PAGE_BYTES
    a.close()
    shards.stop(0)
    assert [pull(b, *each) for each in prompts] == [{"host": 20}] * 2


def test_two_shards_pull_from_each_other_at_once(pair):
    _, a, b = pair("nccl", pages=256)

    def move(owner, puller, seed):
        return pull(puller, *saved_prompt(owner, 7, seed))

    with ThreadPoolExecutor(4) as threads:
        pulls = list(threads.map(move, [a, b] * 8, [b, a] * 8, range(1, 17)))
    assert {"nccl": 7} in pulls
    assert all(each in ({"nccl": 7}, {"tcp": 7}) for each in pulls)


def test_a_pull_takes_tcp_when_its_link_breaks_after_the_receive_is_posted(pair):
    shards, a, b = pair("nccl")
    prompt, receiver = saved_prompt(a, 9, seed=1), shards.processes[1]

    def break_the_link(method, *arguments):
        if method == "call_transport" and arguments[1] == "send":
            eventually(receiver.has_queued_work)
            for each in list(shards.processes[0].communicators):
                each.abort()
            eventually(lambda: not receiver.communicators)
            raise TransferError("the link has broken", "nccl")

    shards.before_peer_call = break_the_link
    assert pull(b, *prompt) == {"tcp": 9}
    assert shards.counters(1)["failed_pulls.nccl"] == 1


def test_neighbours_without_peer_access_still_share_their_pools(pair, machine):
    machine.has_peer_access = False
    _, a, b = pair("mapped")
    assert pull(b, *saved_prompt(a, 9)) == {"tcp": 9}


@pytest.mark.parametrize("num_blocks", [4, 60], ids=["pool", "host"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_hybrid_model_resumes_here_and_on_a_peer(pair, transport, num_blocks):
    model, tokens = model_with(full(0, 1), windowed(2), recurrent(3)), num_blocks * BLOCK
    _, a, b = pair(transport, pages=32, host_pages=256, model=model)
    request, kv = fresh_request(tokens + 1), random_kv(a, tokens, seed=1)
    assert a.save(request, kv, tokens=tokens) == tokens

    def needed(layers):
        return kv_bytes([*layers[:2], [each[-39:] for each in layers[2]], layers[3]], None)

    for engine in (a, b):
        with engine.thread() as worker, worker.hold(request) as hit:
            loaded = hit.empty_kv()
            assert hit.read(loaded) == tokens
        assert needed(loaded) == needed(kv)
    assert set(hit.pulled_bytes) == {transport}
    assert ("host" in a.pulled()) == (num_blocks == 60)


def test_eight_shards_on_one_node_have_a_context_only_on_their_own_gpus(start, machine):
    shards = start(nodes=8, first_gpu=0, one_node=True, host_pages=64)
    engines = [shards.engine(node) for node in range(8)]
    for node, engine in enumerate(engines):
        for num_blocks, step in ((4, 1), (20, 3)):
            prompt = saved_prompt(engine, num_blocks, seed=8 * step + node)
            assert pull(engines[(node + step) % 8], *prompt) == {"mapped": num_blocks}
            assert checked_load(engine, *prompt) == num_blocks * BLOCK
    assert [each.contexts for each in machine.processes] == [{gpu} for gpu in range(8)] * 2


@pytest.mark.parametrize("tier", ["pool", "host"])
@pytest.mark.parametrize(("saved_at", "loaded_at"), [(1, 2), (2, 1)])
def test_the_kernel_reslices_pages_of_another_size(start, tier, saved_at, loaded_at):
    model = model_with(full(0, 1), recurrent(2))
    room = {"pages": 64} if tier == "pool" else {"pages": 4, "host_pages": 64}
    shards, request, whole = start(model=model, **room), fresh_request(129), whole_kv(model, 128)

    def on_gpu(engine, rank):
        kv = engine.empty_kv(128)
        for ours, theirs in zip(sum(kv, ()), sum(share_of(whole, model, rank), ()), strict=True):
            ours.copy_(theirs)
        return kv

    for rank in Rank(tp=saved_at).all_ranks():
        engine = shards.engine(rank.number, "saver", rank=rank)
        assert engine.save(request, on_gpu(engine, rank), tokens=128) == 128
    gpu_copy._idle_stages.clear()  # they are those of other processes
    for rank in Rank(tp=loaded_at).all_ranks():
        engine = shards.engine(rank.number, "loader", rank=rank)
        loaded = engine.empty_kv(128)
        assert engine.load(request, loaded) == 128
        assert kv_bytes(loaded, None) == kv_bytes(share_of(whole, model, rank), None)
