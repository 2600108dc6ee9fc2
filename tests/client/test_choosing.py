"""Which shard a rank attaches to, when it names none and no GPU tells."""

import pytest

from kvcluster import Rank
from kvcluster.errors import ConfigError
from tests.in_process import starting

RANKS = list(Rank(tp=2).all_ranks())


@pytest.fixture
def shards(redis_server):
    with starting(redis_server.url) as start:
        yield start(nodes=4, tensor_parallel=2)


def places(shards):
    return {each["name"]: each["shards"] for each in shards.status()["workers"]}


@pytest.mark.parametrize("ranks", [RANKS, RANKS[::-1]], ids=["in order", "in reverse"])
@pytest.mark.parametrize("at_once", [False, True])
def test_each_rank_gets_an_unused_shard_however_they_start(shards, monkeypatch, ranks, at_once):
    for name in "ab":
        before = shards._directory.refresh()
        with monkeypatch.context() as patch:
            if at_once:  # both read the registry before either is in it
                patch.setattr(shards._directory, "refresh", lambda before=before: before)
            for rank in ranks:
                shards.attach(name, rank=rank)
    assert places(shards) == {
        "a": ["node0-cpu0", "node1-cpu0"],
        "b": ["node2-cpu0", "node3-cpu0"],
    }


def test_ranks_share_a_shard_before_they_take_one_that_drains(shards):
    for node in (0, 1, 3):
        shards.drain(node=node)
    for rank in RANKS:
        shards.attach("a", rank=rank)
    assert places(shards) == {"a": ["node2-cpu0", "node2-cpu0"]}


def test_a_bare_number_is_no_rank(shards):
    with pytest.raises(ConfigError, match=r"rank must be like kvcluster\.Rank.*not 1"):
        shards.attach("a", rank=1)
