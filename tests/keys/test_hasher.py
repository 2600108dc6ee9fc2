import dataclasses
import hashlib
import struct

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvcluster import Request
from kvcluster.errors import ConfigError, ModelError, RequestHashError
from kvcluster.keys.hasher import BlockHasher
from kvcluster.keys.namespace import Namespace
from tests.builders import tiny_model

NAMESPACE = Namespace.of(tiny_model(), 4)
token_lists = st.lists(st.integers(0, 999), max_size=40)


def keys(request, namespace=NAMESPACE):
    hashes = BlockHasher(namespace).hash(request)
    return hashes.first(hashes.num_blocks)


@given(token_lists, st.none() | st.text(max_size=4))
def test_a_hash_is_sha256_of_the_documented_fields(tokens, salt):
    stream = struct.pack("<II", 32, 32) + NAMESPACE.digest()
    if salt is not None:
        stream += struct.pack("<II", 33, len(salt.encode())) + salt.encode()
    expected = []
    for start in range(0, len(tokens) - 3, 4):
        stream += struct.pack("<6I", 64, 16, *tokens[start : start + 4])
        expected.append(hashlib.sha256(stream).digest())
    assert keys(Request(tokens, salt=salt)) == expected


@given(token_lists.filter(bool), st.data())
def test_a_token_changes_its_block_and_every_later_one(tokens, data):
    position = data.draw(st.integers(0, len(tokens) - 1))
    changed = [*tokens[:position], (tokens[position] + 1) % 1000, *tokens[position + 1 :]]
    same = [a == b for a, b in zip(keys(Request(tokens)), keys(Request(changed)), strict=True)]
    assert same == [block < position // 4 for block in range(len(tokens) // 4)]


def test_sampled_hashes_equal_those_of_a_full_pass():
    hashes = BlockHasher(NAMESPACE).hash(Request(list(range(100))))
    assert hashes.at([3, 4, 20]) == [hashes.first(25)[block] for block in (3, 4, 20)]


def test_no_salt_an_empty_salt_and_each_other_salt_differ():
    firsts = {keys(Request([1, 2, 3, 4], salt=salt))[0] for salt in (None, "", "a", "b", "\ud800")}
    assert len(firsts) == 5


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "v2"},
        {"model_type": "qwen2"},
        {"quantization": "awq"},
        {"dtype": "float16"},
        {"rope": "other"},
        {"config_digest": "other"},
        {"block_size": 2},
        {"vocab_size": 1001},
        {"compute_dtype": "float16"},
        {"speculative": "eagle"},
        {"placeholder_tokens": (999,)},
    ],
)
def test_each_namespace_field_changes_every_key(change):
    request = Request(list(range(16)))
    assert not set(keys(request)) & set(keys(request, dataclasses.replace(NAMESPACE, **change)))


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor, lambda t: np.array(t, ">i2")])
def test_tokens_hash_the_same_in_any_container(convert):
    tokens = list(range(500, 509))
    assert keys(Request(convert(tokens))) == keys(Request(tokens))


@pytest.mark.parametrize(
    "tokens",
    [
        [1000],
        [-1],
        [2**32],
        [1.0],
        ["1"],
        [[1]],
        "text",
        b"abcd",
        None,
        {1},
        np.array([2**32 + 1]),
        np.ones(4),
        np.ones((1, 4), int),
    ],
)
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(RequestHashError) as error:
        keys(Request(tokens))
    assert error.value.reason == "token"


def test_a_subclass_is_refused_since_it_may_carry_more():
    class WithSteering(Request):
        pass

    with pytest.raises(RequestHashError, match="WithSteering"):
        keys(WithSteering([1, 2, 3, 4]))


def test_a_prompt_past_the_stable_rope_length_is_refused():
    namespace = dataclasses.replace(NAMESPACE, max_stable_tokens=8)
    assert len(keys(Request([1] * 8), namespace)) == 2
    with pytest.raises(RequestHashError, match="RoPE"):
        keys(Request([1] * 9), namespace)


def test_a_namespace_needs_identified_weights():
    with pytest.raises(ModelError, match="weights="):
        Namespace.of(tiny_model(weights=None), 16)


def test_a_namespace_needs_a_block_size_that_can_be_encoded():
    for block_size in 0, 2**30:
        with pytest.raises(ConfigError, match="block_size"):
            Namespace.of(tiny_model(), block_size)


def test_a_namespace_carries_the_models_settings_through_the_registry():
    settings = {"compute_dtype": "float32", "speculative": "eagle", "placeholder_tokens": (-200, 7)}
    namespace = Namespace.of(dataclasses.replace(tiny_model(), **settings), 4)
    read = msgspec.msgpack.decode(msgspec.msgpack.encode(namespace), type=Namespace)
    assert {read} == {dataclasses.replace(NAMESPACE, **settings)}
    assert read.digest() == namespace.digest()


def test_blocks_out_of_order_are_an_error_and_not_a_wrong_hash():
    with pytest.raises(ValueError, match="ascend"):
        BlockHasher(NAMESPACE).hash(Request([1] * 8)).at([1, 0])
