import dataclasses

import numpy as np
import pytest

from kvcluster import Embeddings, Media, Request
from kvcluster.errors import RequestHashError
from kvcluster.keys.hasher import BlockHasher
from tests.keys.vectors import NAMESPACE, keys

TOKENS = [1, 2, 3, 4]
ROWS = np.ones((2, 3), np.float32)


class Cropped(Media):
    pass


class Unreadable:
    def cpu(self):
        raise RuntimeError("device lost")


BAD_RUNS = [[], None, (0, 1), [(0, 0)], [(-1, 2)], [(3, 2)], [(0, 2**40)], [(0, 2), (1, 2)]]
BAD_RUNS += [[(0.0, 1)], [(0, True)], [(0, 1, 2)], [(0, 1), (0, 1)]]
BAD_VALUES = [None, [[1.0]], ROWS[0], ROWS[None], ROWS[:0], ROWS.astype(int), ROWS.astype(object)]
CASES = [
    *(("media", {"media": [Media("a", runs)]}) for runs in BAD_RUNS),
    *(("media", {"media": [Media(name, [(0, 1)])]}) for name in (None, "", 7)),
    ("media", {"media": [Media("a", [(0, 2)]), Media("b", [(1, 2)])]}),
    ("media", {"media": iter([Media("a", [(0, 1)])])}),
    ("unknown", {"media": [Cropped("a", [(0, 1)])]}),
    ("unknown", {"embeddings": [ROWS]}),
    ("placeholder", {"tokens": [1, 2, 3, 4, 999]}),
    ("placeholder", {"tokens": [999, 999], "media": [Media("a", [(0, 1)])]}),
    ("token", {"tokens": [999, 1001], "media": [Media("a", [(0, 1)])]}),
    ("token", {"tokens": [999, 2**32 + 1], "media": [Media("a", [(0, 1)])]}),
    ("lora", {"lora": ""}),
    ("lora", {"lora": 1}),
    ("salt", {"salt": b"a"}),
    *(("embeddings", {"embeddings": [Embeddings(values)]}) for values in BAD_VALUES),
    *(("embeddings", {"embeddings": [Embeddings(ROWS, start)]}) for start in (-1, 3, 0.0, 2**40)),
    ("embeddings", {"embeddings": [Embeddings(ROWS), Embeddings(ROWS, 1)]}),
    ("embeddings", {"embeddings": ROWS}),
    ("invalid", {"tokens": Unreadable()}),
]


@pytest.mark.parametrize(("reason", "fields"), CASES)
def test_a_bad_request_is_refused_alone_and_in_every_mode(reason, fields):
    hasher = BlockHasher(NAMESPACE)
    for mode in hasher.hash, hasher.stream:
        with pytest.raises(RequestHashError) as error:
            mode(Request(**{"tokens": TOKENS} | fields))
        assert error.value.reason == reason
    assert [hasher.hash(Request(TOKENS)).first(1)[0].hex()] == keys(Request(TOKENS))


def test_without_a_vocab_size_text_works_and_media_names_it():
    namespace = dataclasses.replace(NAMESPACE, vocab_size=None)
    assert len(keys(Request([1, 2, 3, 5000]), namespace)) == 1
    with pytest.raises(RequestHashError, match="vocab_size"):
        keys(Request(TOKENS, media=[Media("a", [(0, 1)])]), namespace)


def test_a_stream_that_refused_a_piece_refuses_the_rest():
    stream = BlockHasher(NAMESPACE).stream(Request(TOKENS))
    for piece in [1000], TOKENS:
        with pytest.raises(RequestHashError, match="token 1000"):
            stream.extend(piece)


def test_a_stream_is_held_to_the_stable_rope_length():
    hasher = BlockHasher(dataclasses.replace(NAMESPACE, max_stable_tokens=4))
    with pytest.raises(RequestHashError, match="RoPE"):
        hasher.stream(Request(TOKENS), prompt_length=5)
    stream = hasher.stream(Request(TOKENS))
    with pytest.raises(RequestHashError, match="RoPE"):
        stream.extend([5])
