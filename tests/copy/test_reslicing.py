"""Any rank's slice can be put together from the pages of any other tensor-parallel size."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcluster import Rank
from kvcluster.copy import host_copy
from kvcluster.copy.engine_copy import copy_pages
from kvcluster.copy.paged import EngineKV, empty_layers
from kvcluster.copy.reslicing import reslice
from kvcluster.errors import MismatchError
from kvcluster.memory.extents import PageShape
from kvcluster.memory.host import HostMemory
from kvcluster.pool.parts import RankLayout
from tests.builders import full, model_with
from tests.slicing import groups, share_of, whole_kv

BLOCK = 4
MEMORY = HostMemory.allocate(1 << 20)


def copy(part, blocks, *, to_pool):
    page = PageShape(part.page_bytes, part.starts, part.strides)
    copy_pages(MEMORY, blocks.planes, [part.page_bytes], [0], to_pool=to_pool, page=page)


@settings(max_examples=150)
@given(groups(), st.sampled_from([1, 2, 4, 8]), st.sampled_from([1, 2, 4, 8]), st.data())
def test_a_rank_gets_exactly_its_share(group, saved_at, loaded_at, data):
    model = model_with(group)
    whole, rank = (
        whole_kv(model, BLOCK),
        Rank(tp=loaded_at, tp_rank=data.draw(st.integers(0, loaded_at - 1))),
    )
    layout = RankLayout.of(model, BLOCK, rank)
    loaded = empty_layers(layout, BLOCK, None)
    (part,), (target,) = layout.parts, EngineKV(loaded, layout).at(BLOCK)
    ours, our_count = part.slice.heads
    with mock.patch.object(
        host_copy, "_compiled", data.draw(st.sampled_from([host_copy._compiled, None]))
    ):
        for saver in Rank(tp=saved_at).all_ranks():
            theirs = RankLayout.of(model, BLOCK, saver)
            number, count = heads = theirs.parts[0].slice.heads
            if number * our_count < (ours + 1) * count and ours * count < (number + 1) * our_count:
                (source,) = EngineKV(share_of(whole, model, saver), theirs).at(BLOCK)
                copy(theirs.parts[0], source, to_pool=True)
                copy(*reslice(part, target, heads, theirs.parts[0].page_bytes), to_pool=False)
    for got, expected in zip(loaded, share_of(whole, model, rank), strict=True):
        for one, other in zip(got, expected, strict=True):
            assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def test_a_page_of_an_unexpected_size_is_not_read():
    layout = RankLayout.of(model_with(full(0)), BLOCK, Rank(tp=2))
    (part,), (target,) = layout.parts, EngineKV(empty_layers(layout, BLOCK, None), layout).at(BLOCK)
    with pytest.raises(MismatchError, match="page has 100 bytes"):
        reslice(part, target, (0, 1), 100)
