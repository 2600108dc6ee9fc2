"""Which shard a rank attaches to, when it names none and no GPU tells."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvcluster import Rank
from kvcluster.client import adapters, worker
from kvcluster.client.adapters import ClusterControls
from kvcluster.client.choosing import choose_shard
from kvcluster.errors import ConfigError, PoolError
from tests.in_process import starting


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield start


@pytest.mark.parametrize(("names", "tp"), [("abcd", 1), ("ab", 2)])
def test_ranks_and_replicas_that_start_together_get_a_shard_each(start, monkeypatch, names, tp):
    shards, keeper = start(nodes=4, tensor_parallel=tp), worker.SessionKeeper
    # As a large pool does, which leaves the others time to read the registry.
    monkeypatch.setattr(worker, "SessionKeeper", lambda *given: time.sleep(0.2) or keeper(*given))
    with ThreadPoolExecutor(4) as threads:
        attaching = [
            threads.submit(shards.attach, name, rank=rank)
            for name in names
            for rank in Rank(tp=tp).all_ranks()
        ]
    assert len({each.result().shard for each in attaching}) == 4


def test_an_engine_that_stalls_as_it_attaches_does_not_stop_the_next(start):
    shards = start(timeouts={"pull_s": 0.5, "call_s": 1})
    with choose_shard(shards._directory, shards.name, node=None, slot=None, rank=0) as stalled:
        assert shards.attach("b").shard == stalled.name


def test_a_refused_engine_takes_no_shard(start):
    shards = start()
    with pytest.raises(PoolError):
        shards.attach("a", block_size=1 << 14)
    assert shards.attach("b").shard == "node0-cpu0"


def test_ranks_share_a_shard_before_they_take_one_that_drains(start):
    shards = start(tensor_parallel=2)
    shards.drain(node=0)
    assert [shards.attach("a", rank=r).shard for r in Rank(tp=2).all_ranks()] == ["node1-cpu0"] * 2


def test_a_bare_number_is_no_rank(start):
    with pytest.raises(ConfigError, match=r"rank must be like kvcluster\.Rank.*not 1"):
        start().attach("a", rank=1)


def test_a_rank_on_another_gpus_shard_hears_when_its_own_is_live(start, monkeypatch):
    shards, controls = start(), ClusterControls(None)
    attached = shards.attach("a")
    attached._context = replace(attached._context, gpu=0)
    live = [SimpleNamespace(placement=SimpleNamespace(gpu="GPU-0"))]
    monkeypatch.setattr(adapters, "visible_gpus", lambda: ["GPU-0", "GPU-1"])
    directory = SimpleNamespace(current=lambda: SimpleNamespace(shards=dict(enumerate(live))))
    monkeypatch.setattr(controls, "_cluster", SimpleNamespace(_directory=directory))
    assert [controls.has_nearer_shard(attached, gpu) for gpu in (0, 1)] == [False, False]
    live.append(SimpleNamespace(placement=SimpleNamespace(gpu="GPU-1")))
    assert [controls.has_nearer_shard(attached, gpu) for gpu in (0, 1)] == [False, True]
