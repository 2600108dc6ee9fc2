"""Every block hash of one long prompt, from a Python list, beside vLLM's block hashing."""

import hashlib
import os
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec

from benchmarks.race import Contender, Figure, Rounds, race
from benchmarks.report import Report
from kvcluster.cli.main import Json
from kvcluster.keys.hasher import BlockHasher
from kvcluster.keys.namespace import Namespace
from kvcluster.keys.request import Request

NUM_TOKENS = 32_768
BLOCK_SIZE = 16
VOCAB_SIZE = 128_256
NAMESPACE = Namespace(
    weights="benchmark",
    model_type="llama",
    quantization="",
    dtype="bfloat16",
    compute_dtype="bfloat16",
    rope="",
    config_digest="",
    block_size=BLOCK_SIZE,
    vocab_size=VOCAB_SIZE,
)

Hashing = Callable[[], list[bytes]]


def run(rounds: int) -> Report:
    tokens = random.Random(0).choices(range(VOCAB_SIZE), k=NUM_TOKENS)
    hasher = BlockHasher(NAMESPACE)

    def ours() -> list[bytes]:
        hashes = hasher.hash(Request(tokens))
        return hashes.first(hashes.num_blocks)

    baseline, theirs = _real_vllm(tokens) if find_spec("vllm") else _like_vllm(tokens)
    seconds = race({"keys": _contender(ours), "vllm": _contender(theirs)}, rounds)
    figures = {name: Figure.of([1e3 * s for s in each], "ms") for name, each in seconds.items()}
    return Report(
        {"tokens": NUM_TOKENS, "block_size": BLOCK_SIZE, "rounds": rounds, "baseline": baseline},
        {"keys_vs_vllm": figures["vllm"].median / figures["keys"].median},
        figures,
    )


def _contender(hashing: Hashing) -> Contender:
    expected = hashing()
    is_complete = len(set(expected)) == NUM_TOKENS // BLOCK_SIZE
    result: list[bytes] = []
    return Contender(
        lambda: result.extend(hashing()), result.clear, lambda: is_complete and result == expected
    )


def _real_vllm(tokens: list[int]) -> tuple[str, Hashing]:
    """The function that vLLM's scheduler calls for a new request, with its default algorithm."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout, where the report goes.
        vllm = import_module("vllm")
        blocks = import_module("vllm.v1.core.kv_cache_utils")
        algorithm = import_module("vllm.config").CacheConfig.prefix_caching_hash_algo
        function = import_module("vllm.utils.hashing").get_hash_fn_by_name(algorithm)
        blocks.init_none_hash(function)
        request = import_module("vllm.v1.request").Request("0", tokens, vllm.SamplingParams(), None)
    block_hasher = blocks.get_request_block_hasher(BLOCK_SIZE, function)
    return f"vLLM {vllm.__version__}, {algorithm}", lambda: block_hasher(request)


def _like_vllm(tokens: list[int]) -> tuple[str, Hashing]:
    """vLLM 0.32's default scheme: SHA-256 of a pickled (parent hash, tokens, extras) a block.

    It keeps vLLM's steps for each block, the search for extras among them.
    """
    prompt = _Prompt(tokens)

    def digest(value: object) -> bytes:
        return hashlib.sha256(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)).digest()

    def link(parent: bytes, block: list[int], extras: object) -> bytes:
        return digest((parent, tuple(block), extras))

    def hashing() -> list[bytes]:
        parent, hashes = digest("seed"), []
        for start in range(0, len(tokens) - BLOCK_SIZE + 1, BLOCK_SIZE):
            stop = start + BLOCK_SIZE
            parent = link(parent, prompt[start:stop], prompt.extras(start, stop))
            hashes.append(parent)
        return hashes

    return "a re-implementation of vLLM 0.32's sha256 scheme, as vLLM is not installed", hashing


class _Prompt:
    """A text request as vLLM holds one: tokens behind a read-only view, and no extras."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._features: dict[str, object] = dict.fromkeys(("lora", "media", "embeddings"))

    def __getitem__(self, span: slice) -> list[int]:
        return self._tokens[span]

    def extras(self, start: int, stop: int) -> tuple[object, ...] | None:
        found = (
            self._keys("lora", start, stop)
            + self._keys("media", start, stop)
            + self._keys("embeddings", start, stop)
        )
        return tuple(found) if found else None

    def _keys(self, name: str, start: int, stop: int) -> list[object]:
        feature = self._features[name]
        return [] if feature is None else [(name, feature, start, stop)]


def command(rounds: Rounds = 101, as_json: Json = False) -> None:
    """All 2,048 block hashes of a 32k-token list, beside vLLM's block hashing."""
    run(rounds).show(as_json)
