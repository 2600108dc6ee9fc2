"""Never a wrong byte, with real shard actors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.builders import eventually, kv_bytes
from tests.faults import traps
from tests.faults.farm import POOL_PAGES, Saved, kill

pytestmark = pytest.mark.slow


def test_a_write_that_fails_halfway_is_a_miss_and_frees_its_slots(farm):
    a, saved = farm.a, Saved(farm.a, POOL_PAGES)
    unreadable = [torch.empty_like(tensor, device="meta") for tensor in saved.kv[1]]
    before = a.stats().get("failed_saves.copy", 0)
    with a.save_layers(saved.request) as saving:
        saving.write(0, saved.kv[0])
        saving.write(1, unreadable)
    assert (saving.tokens, saved.load(a), saved.load(farm.b)) == (0, 0, 0)
    assert a.stats()["failed_saves.copy"] == before + 1
    assert Saved.at(a, POOL_PAGES).hits(a)


@pytest.mark.parametrize("layers_written", [1, 2])
def test_a_request_preempted_during_its_save_is_right_or_absent(farm, layers_written):
    saved = Saved(farm.a)
    engine = [[tensor.clone() for tensor in layer] for layer in saved.kv]
    with farm.a.save_layers(saved.request) as saving:
        for layer in range(layers_written):
            saving.write(layer, engine[layer])
        for tensor in (each for layer in engine for each in layer):
            tensor.zero_()  # the engine gives the blocks to another request
    assert saved.load(farm.a) == (saved.tokens if layers_written == 2 else 0)


def test_a_byte_that_flips_on_the_wire_is_a_counted_miss(farm):
    farm.link(farm.a, farm.b)
    saved, before = Saved.at(farm.a), farm.b.stats().get("failed_pulls.checksum", 0)
    if farm.device == "cuda":
        farm.trap(
            farm.b, "transport.nccl.cupy_fabric.CupyFabric.checksums", traps.flip_what_arrived
        )
    else:  # its first send is the answer to the ticket
        farm.trap(farm.a, "transport.tcp.wire.Wire.send", traps.flip_what_is_sent, skip=1)
    assert saved.load(farm.b) == 0
    assert farm.b.stats()["failed_pulls.checksum"] == before + 1
    eventually(lambda: saved.hits(farm.b))


def test_an_engine_that_stalls_past_its_lease_fails_whole_or_by_layer(farm):
    a, saved = farm.a, Saved.at(farm.a)
    with a.hold(saved.request) as whole, a.hold(saved.request) as by_layer:
        assert whole.tokens == by_layer.tokens == saved.tokens
        Saved.at(a, POOL_PAGES)  # which takes their slots too
        assert whole.read(whole.empty_kv()) == 0
        assert not by_layer.read_layers(by_layer.empty_kv()).wait(0)


STALLS = {
    ("cpu", "mapped"): ("puller", "transport.mapped.copy_between"),
    ("cpu", "between nodes"): ("owner", "memory.host.HostBuffer.readable"),
    ("cuda", "between nodes"): ("owner", "transport.nccl.cupy_fabric._CupyCommunicator.post"),
}


@pytest.mark.parametrize("path", ["mapped", "between nodes"])
def test_a_pull_that_stalls_past_its_lease_stores_nothing(farm, path, stack, tmp_path):
    if (farm.device, path) not in STALLS:
        pytest.skip("each node has one GPU shard")
    owner, puller, flag = farm.a, farm.b, tmp_path / "stalled"
    if path == "mapped":
        puller = stack.enter_context(farm.cluster.attach("near", node=0, shard=1))
    else:
        farm.link(owner, puller)
    saved, (end, target) = Saved.at(owner), STALLS[farm.device, path]
    farm.trap(owner if end == "owner" else puller, target, traps.stall, flag)
    load = stack.enter_context(ThreadPoolExecutor(1)).submit(saved.load, puller)
    stack.callback(flag.unlink, missing_ok=True)
    eventually(flag.exists)
    Saved.at(owner, POOL_PAGES)
    flag.unlink()
    assert load.result() == 0
    farm.settle()
    assert saved.load(puller) == 0


def test_a_shard_that_restarts_between_reserve_and_commit_stores_nothing(farm):
    a, saved = farm.a, Saved(farm.a)
    with a.save_layers(saved.request) as saving:
        saving.write(0, saved.kv[0])
        kill(farm.process(a))
        successors = Saved.at(a)  # in the slots that the first save was given
        saving.write(1, saved.kv[1])
    assert (saving.tokens, saved.load(a), saved.load(farm.b)) == (0, 0, 0)
    assert successors.hits(a)


@pytest.mark.gpu
@pytest.mark.parametrize("by_layer", [False, True], ids=["engine's stream", "side stream"])
def test_a_stalled_stream_gives_exact_bytes_while_buffers_are_recycled(farm, by_layer):
    a, saved = farm.a, Saved.at(farm.a)
    if farm.device != "cuda":
        pytest.skip("a host pool has no stream")
    with torch.cuda.stream(torch.cuda.Stream()), a.hold(saved.request) as hit:
        loaded = hit.empty_kv()
        torch.cuda._sleep(500_000_000)
        for tensor in (each for layer in loaded for each in layer):
            tensor.fill_(1)  # the blocks' last user, still queued behind the stall
        assert hit.read_layers(loaded).wait(1) if by_layer else hit.read(loaded)
    Saved.at(a, POOL_PAGES)
    torch.cuda.synchronize()
    assert kv_bytes(loaded, saved.tokens) == kv_bytes(saved.kv, saved.tokens)
