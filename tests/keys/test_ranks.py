import dataclasses

import pytest

from kvcluster.errors import ConfigError, ModelError
from kvcluster.keys.parallel import Rank
from kvcluster.keys.ranks import RankHasher, Slice, group_of, split_key
from kvcluster.pool.layout import PageLayout
from tests.builders import full, mla, model_with, recurrent, windowed


def tags(model, **sizes):
    """For each rank, its slices' tags."""
    return [[each.tag() for each in rank.slices(model, 16)] for rank in Rank(**sizes).all_ranks()]


def test_storage_keys_differ_by_each_part_of_the_slice():
    whole = Slice(group=0, layers=(0, 1))
    changes = [{}, {"group": 1}, {"layers": (0,)}, {"heads": (0, 2)}, {"heads": (1, 2)}]
    changes += [{"context": (0, 2, 16)}, {"context": (0, 2, 1)}, {"layout": "x"}]
    stored = [
        RankHasher(dataclasses.replace(whole, **each).tag()).keys([b"h" * 32])[0]
        for each in changes
    ]
    assert len(set(stored)) == len(changes)
    assert [group_of(key) for key in stored[:3]] == [0, 1, 0]
    assert {split_key(key)[1] for key in stored} == {b"h" * 32}


def test_no_two_ways_to_divide_a_model_share_a_slice():
    model = model_with(full(0, 1, heads=8))
    ways = [{}, {"tp": 2}, {"tp": 4}, {"pp": 2}, {"cp": 2}, {"cp": 4}, {"tp": 2, "pp": 2, "cp": 2}]
    found = [tag for sizes in ways for (tag,) in tags(model, **sizes)]
    assert len(set(found)) == len(found) == 23


def test_ranks_beyond_the_kv_heads_share_their_neighbours_slice():
    model = model_with(full(0, heads=2))
    (first,), (second,) = tags(model, tp=2)
    assert tags(model, tp=4) == [[first], [first], [second], [second]]
    assert [r.replica(*r.slices(model, 16)) for r in Rank(tp=4).all_ranks()] == [(0, 2), (1, 2)] * 2


def test_a_hybrid_replicates_its_mla_and_shards_its_state():
    model = model_with(mla(0), recurrent(1))
    (latent_0, state_0), (latent_1, state_1) = tags(model, tp=2)
    assert (latent_0 == latent_1, state_0 == state_1) == (True, False)
    assert [spec.entry_bytes for spec in PageLayout.of(model, 16, Rank(tp=2)).specs] == [48, 88]


def test_a_stage_has_slices_only_of_the_groups_that_it_runs():
    model = model_with(full(0, 3), recurrent(1, 2))
    ranks = Rank(pp=2, stage_layers=[3, 1]).all_ranks()
    assert [[each.layers for each in r.slices(model, 16)] for r in ranks] == [
        [(0,), (1, 2)],
        [(3,)],
    ]


@pytest.mark.parametrize(
    ("group", "sizes", "cause"),
    [
        (full(0), {"tp": 2, "tp_rank": 2}, "tp_rank=2"),
        (full(0), {"cp": 0}, "cp=0"),
        (full(0, heads=3), {"tp": 2}, "3 KV heads"),
        (full(0, 1, 2), {"pp": 2}, "stage_layers"),
        (full(0), {"cp": 2, "cp_interleave": 5}, "cp_interleave"),
        (windowed(0), {"cp": 2}, "window"),
    ],
)
def test_what_cannot_be_divided_is_refused_by_name(group, sizes, cause):
    def divide(model):
        PageLayout.of(model, 16, Rank(**sizes))
        tags(model, **sizes)

    with pytest.raises((ConfigError, ModelError), match=cause):
        divide(model_with(group))
