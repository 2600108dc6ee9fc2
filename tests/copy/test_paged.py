import numpy as np
import pytest
import torch

from kvcluster import PagedKV
from kvcluster.copy.paged import EngineKV
from kvcluster.errors import MismatchError
from kvcluster.keys.parallel import Rank
from kvcluster.pool.parts import RankLayout
from tests.builders import tiny_model

MODEL = tiny_model(num_attention_heads=3, num_key_value_heads=3, hidden_size=24, dtype="float32")
LAYOUT = RankLayout.of(MODEL, 4, Rank())


def as_blocks(kv):
    return EngineKV(kv, LAYOUT).at(100)[0]


def layers(*shape):
    return [[torch.zeros(shape), torch.zeros(shape)] for _ in range(2)]


def with_last(tensor):
    kv = layers(8, 3, 8)
    kv[1][1] = tensor
    return kv


@pytest.mark.parametrize("head_major", [False, True])
def test_whole_blocks_are_views_of_the_engines_tensors(head_major):
    kv = layers(1, 3, 11, 8) if head_major else layers(11, 3, 8)
    blocks = as_blocks(kv)
    blocks.planes[3][1, 2, 0, 5] = 1
    assert list(blocks.ids) == [0, 1]
    assert kv[1][1].nonzero().tolist() == [[0, 0, 6, 5] if head_major else [6, 0, 5]]


@pytest.mark.parametrize("num_tokens", [0, 3])
def test_less_than_a_block_is_no_blocks(num_tokens):
    assert not as_blocks(layers(num_tokens, 3, 8)).ids


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_block_ids_may_be_any_sequence_of_integers(make):
    assert as_blocks(PagedKV(torch.zeros(2, 2, 6, 4, 3, 8), make([5, 0]))).ids == [5, 0]


@pytest.mark.parametrize(
    ("kv", "message"),
    [
        (None, "tuple of tensors"),
        ([[torch.zeros(8, 3, 8)] * 3] * 2, r"layer 0 has 3 tensors, not \(K, V\)"),
        (layers(8, 3, 8)[:1], "1 layers but this rank has 2"),
        (with_last(np.zeros((8, 3, 8))), "layer 1's V is a ndarray"),
        (with_last(torch.zeros(8, 3, 8).half()), "layer 1's V is torch.float16 but .* float32"),
        (with_last(torch.zeros(8, 8, 3)), r"layer 1's V has shape \(8, 8, 3\)"),
        (with_last(torch.zeros(())), r"layer 1's V has shape \(\)"),
        (layers(2, 3, 8, 8), "layer 0's K has shape"),
        (PagedKV(layers(6, 8, 3, 8), [0]), r"not \(blocks, 4, 3, 8\)"),
        (PagedKV(layers(6, 4, 3, 8), [6]), "within the engine's 6 blocks"),
        (PagedKV(layers(6, 4, 3, 8), [-1]), "within the engine's 6 blocks"),
        (PagedKV(layers(6, 4, 3, 8), [1, 1]), "one block twice"),
        (PagedKV(layers(6, 4, 3, 8), [1.0]), "flat sequence of integers"),
        (PagedKV(layers(6, 4, 3, 8), torch.tensor([[1], [2]])), "flat sequence of integers"),
    ],
)
def test_a_mistake_is_named(kv, message):
    with pytest.raises(MismatchError, match=message):
        as_blocks(kv)
