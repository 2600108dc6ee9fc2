import threading

import pytest
import torch

from kvcluster import PagedKV
from kvcluster.copy import engine_copy
from kvcluster.errors import MismatchError
from tests.builders import fresh_request, full, kv_bytes, model_with, random_kv
from tests.in_process import InProcessCluster


@pytest.fixture
def shards(redis_server):
    with InProcessCluster(redis_server.url, model=model_with(full(0, 1, 3))) as running:
        yield running
        assert [running.leases(node) for node in running.shards] == [0, 0]


@pytest.fixture
def a(shards):
    return shards.attach("a", node=0)


@pytest.fixture
def gate(monkeypatch):
    """Each copy out of the pool takes one permit."""
    permits, real = threading.Semaphore(0), engine_copy.copy_pages

    def gated(*arguments, to_pool, **options):
        assert to_pool or permits.acquire(timeout=60)
        real(*arguments, to_pool=to_pool, **options)

    monkeypatch.setattr(engine_copy, "copy_pages", gated)
    return permits


def test_layers_saved_one_by_one_load_whole_on_another_node(shards, a):
    b, request, kv = shards.attach("b", node=1), fresh_request(70), random_kv(a, 70)
    with a.save_layers(request) as saving:
        for layer in (3, 0, 1):
            assert shards.lookup(request).tokens == 0
            scratch = [tensor.clone() for tensor in kv[layer]]
            saving.write(layer, scratch)
            scratch[0].zero_()
    loaded = b.empty_kv(70)
    assert saving.tokens == b.load(request, loaded) == 64
    assert kv_bytes(loaded, 64) == kv_bytes(kv, 64)


def test_a_save_with_a_layer_missing_or_an_error_stores_nothing(a):
    request, kv = fresh_request(70), random_kv(a, 70)
    with a.save_layers(request) as saving:
        saving.write(0, kv[0])
    with pytest.raises(MismatchError, match="no block 1"), a.save_layers(request) as short:
        short.write(0, [tensor[:16] for tensor in kv[0]])
    assert (saving.tokens, short.tokens, a.load(request, kv)) == (0, 0, 0)
    assert a.stats()["failed_saves.incomplete"] == 1


def test_layer_0_can_be_used_while_later_layers_are_still_to_come(a, gate):
    request, kv = fresh_request(70), random_kv(a, 70)
    a.save(request, kv)
    with a.hold(request) as hit:
        loaded = hit.empty_kv()
        load = hit.read_layers(loaded)
        gate.release()
        assert load.wait(0)
        assert kv_bytes(loaded[:1], 64) == kv_bytes(kv[:1], 64)
        assert not loaded[1][0].any()
        gate.release(2)
        assert load.wait(3)
        assert hit.read(loaded) == 0
    assert (load.tokens, a.stats()["loaded_tokens"]) == (64, 64)
    assert kv_bytes(loaded, 64) == kv_bytes(kv, 64)


def test_each_layer_is_validated_after_its_own_copy(shards, a, gate):
    request = fresh_request(70)
    a.save(request, random_kv(a, 70))
    with a.hold(request) as hit:
        load = hit.read_layers(hit.empty_kv())
        gate.release()
        assert load.wait(0)
        shards.invalidate(salt=request.salt)
        gate.release(2)
        assert [load.wait(layer) for layer in range(4)] == [True, False, False, False]
    assert a.stats()["failed_loads.lease"] == 1


def test_a_miss_lands_no_layer(a):
    with a.hold(fresh_request(70)) as hit:
        load = hit.read_layers(hit.empty_kv())
        assert (load.tokens, load.wait(0)) == (0, False)


def test_a_paged_engine_keeps_the_blocks_that_it_already_has(a):
    request, kv = fresh_request(70), random_kv(a, 64)
    paged = [[tensor.view(4, 16, 2, 8) for tensor in layer] for layer in kv]
    with a.save_layers(request, tokens=64) as saving:
        for layer in range(4):
            saving.write(layer, PagedKV(paged, range(4)))
    loaded = [[torch.zeros_like(tensor) for tensor in layer] for layer in paged]
    with a.hold(request) as hit:
        assert hit.read_layers(PagedKV(loaded, [None, 1, 2, 3]), start=32).wait(3)
    assert not any(tensor[:2].any() for layer in loaded for tensor in layer)
    later = [[[tensor[2:] for tensor in layer] for layer in each] for each in (loaded, paged)]
    assert kv_bytes(later[0], 2) == kv_bytes(later[1], 2)
