"""Prompts for a hybrid model, each with KV that follows from its tokens, its rank and a version."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from kvcluster import ModelSpec, Request
from kvcluster.copy.paged import Layers
from kvcluster.model.groups import LayerGroup, StateTensor

TP, BLOCK = 2, 16
LAYERS, HEADS, HEAD_DIM, VOCAB_SIZE = 4, 4, 32, 50_000
PAGE_BYTES = 2 * 2 * BLOCK * HEADS // TP * HEAD_DIM * 2
"""One rank's page of the two full-attention layers."""
POOL_PAGES = 256
MAX_BLOCKS = 40
LONG_BLOCKS = 320
"""Each rank's share of a long prompt is larger than the pool."""
INVALIDATED_SALT = "tenant-1"

_WINDOW_LAYER, _STATE_LAYER, _WINDOW_BLOCKS = 1, 2, 3
_SYSTEM_BLOCKS = 4
_LONG_CONVERSATIONS, _LONG_SHARE = 3, 0.1
_ODD = 0x9E3779B97F4A7C15
_INVERSE = pow(_ODD, -1, 1 << 64)

_Words = NDArray[np.uint64]


def soak_model() -> ModelSpec:
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "hidden_size": HEADS * HEAD_DIM,
        "vocab_size": VOCAB_SIZE,
        "dtype": "bfloat16",
    }
    model = ModelSpec.from_hf(config, weights="soak")
    full = replace(model.groups[0], layers=(0, 3))
    window = replace(full, kind="window", layers=(_WINDOW_LAYER,), window=_WINDOW_BLOCKS * BLOCK)
    states = (
        StateTensor(role="conv", shape=(16, 32), dtype="bfloat16", parts=((4, 4),)),
        StateTensor(role="temporal", shape=(4, 16, 16), dtype="float32", parts=((4, 1),)),
    )
    recurrent = LayerGroup(kind="state", layers=(_STATE_LAYER,), states=states)
    return replace(model, groups=(full, window, recurrent))


def shares_of(whole: Layers) -> list[Layers]:
    """Views the tensors of an engine with one rank as those of each of `TP` ranks."""
    return [
        [
            [each.chunk(TP, 0 if layer == _STATE_LAYER else 1)[rank] for each in tensors]
            for layer, tensors in enumerate(whole)
        ]
        for rank in range(TP)
    ]


@dataclass(frozen=True)
class Checked:
    num_bytes: int = 0
    wrong_bytes: int = 0
    stale_bytes: int = 0
    """They are right for a version that has been invalidated."""


@dataclass(frozen=True)
class Prompt:
    request: Request
    names: _Words
    """A number for each block's prefix. It is not the block's hash, so that a hasher that merged
    two prefixes would be caught too."""

    @classmethod
    def of(cls, conversation: int, num_blocks: int) -> "Prompt":
        """Conversations start with one of a few system prompts, under one of two salts."""
        system, tenant = conversation % 3, conversation % 2
        speakers = np.where(np.arange(num_blocks) < _SYSTEM_BLOCKS, system, 3 + conversation)
        return cls._spoken_by(speakers, tenant, f"tenant-{tenant}")

    @classmethod
    def private(cls, number: int, num_blocks: int) -> "Prompt":
        """It has a salt of its own, so it shares no page with any other prompt."""
        return cls._spoken_by(np.full(num_blocks, number), 2, f"private-{number}")

    @classmethod
    def draw(cls, rng: random.Random, num_conversations: int) -> "Prompt":
        """A few conversations are hot, a few are long, and the rest push each other out."""
        if rng.random() < _LONG_SHARE:
            return cls.of(rng.randrange(_LONG_CONVERSATIONS), LONG_BLOCKS)
        return cls.of(int(num_conversations * rng.random() ** 3), rng.randint(1, MAX_BLOCKS))

    @property
    def num_tokens(self) -> int:
        """Those in whole blocks. The request has one more."""
        return len(self.names) * BLOCK

    def fill(self, kv: Layers, rank: int, version: int) -> None:
        """Writes what that rank computes for the whole prompt."""
        for tensor, words in self._planes(kv, rank, len(self.names)):
            made = (words + np.uint64(version * _ODD % (1 << 64))).view(np.uint8)
            raw = tensor.view(torch.uint8)
            raw.copy_(torch.from_numpy(made).view(raw.shape))

    def check(self, kv: Layers, rank: int, num_tokens: int, versions: range) -> Checked:
        """Compares all that a hit of that length must hold with any of these versions."""
        total = wrong = stale = 0
        for tensor, words in self._planes(kv, rank, num_tokens // BLOCK):
            loaded = tensor.view(torch.uint8).reshape(-1).cpu().numpy().view(np.uint64)
            found = (loaded - words) * np.uint64(_INVERSE)  # each word's version
            is_wrong = found >= versions.stop
            right = words[is_wrong] + np.uint64(versions.start * _ODD % (1 << 64))
            wrong += int(np.count_nonzero(loaded[is_wrong].view(np.uint8) != right.view(np.uint8)))
            stale += 8 * int(np.count_nonzero(found < versions.start))
            total += loaded.nbytes
        return Checked(total, wrong, stale)

    @classmethod
    def _spoken_by(cls, speakers: NDArray[np.int64], tenant: int, salt: str) -> "Prompt":
        tokens = np.zeros((len(speakers), BLOCK), np.int64)
        tokens[:, 0], tokens[:, 1] = np.divmod(speakers, VOCAB_SIZE)
        names = (speakers * LONG_BLOCKS + np.arange(len(speakers))) * 3 + tenant
        return cls(Request(np.append(tokens, 0), salt=salt), names.astype(np.uint64))

    def _planes(
        self, kv: Layers, rank: int, num_blocks: int
    ) -> Iterator[tuple[torch.Tensor, _Words]]:
        """Yields what an engine needs to resume after so many blocks, with version 0's bytes."""
        for layer, tensors in enumerate(kv if num_blocks else ()):
            tail = {_WINDOW_LAYER: _WINDOW_BLOCKS, _STATE_LAYER: 1}.get(layer, num_blocks)
            first = max(num_blocks - tail, 0)
            for number, whole in enumerate(tensors):
                tokens = slice(first * BLOCK, num_blocks * BLOCK)
                tensor = whole if layer == _STATE_LAYER else whole[tokens]
                plane = np.uint64((rank * LAYERS + layer) * 2 + number)
                names = self.names[first:num_blocks] * np.uint64(TP * LAYERS * 2) + plane
                places = np.arange(1, tensor.nbytes // 8 // len(names) + 1, dtype=np.uint64)
                words = ((names[:, None] << np.uint64(16)) + places).ravel() * np.uint64(_ODD)
                yield tensor, words ^ (words >> np.uint64(29))
