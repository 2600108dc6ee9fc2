import numpy as np
import torch

from kvcluster import Embeddings, Request
from tests.keys import reference
from tests.keys.vectors import FIELDS, keys

VALUES = np.arange(24, dtype=np.float32).reshape(8, 3)


def keys_of(values):
    return keys(Request([0] * 8, embeddings=[Embeddings(values)]))


def test_the_container_and_its_memory_layout_do_not_matter():
    forms = [
        np.asfortranarray(VALUES),
        VALUES.astype(">f4"),
        VALUES.repeat(2, axis=1)[:, ::2],
        torch.tensor(VALUES, requires_grad=True),
        torch.tensor(VALUES.T.copy()).T,
    ]
    assert [keys_of(each) for each in forms] == [keys_of(VALUES)] * len(forms)


def test_bfloat16_is_hashed_as_it_is_and_differs_from_float16_of_the_same_bytes():
    ones = torch.ones(8, 2, dtype=torch.bfloat16)
    span = {"start": 0, "dtype": "bfloat16", "rows": ["803f803f"] * 8}
    expected = reference.block_hashes(FIELDS, {"tokens": [0] * 8, "embeddings": [span]})
    assert keys_of(ones) == expected
    assert not set(expected) & set(keys_of(ones.view(torch.float16)))
