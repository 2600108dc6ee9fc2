"""Prompts that share prefixes, each with KV that follows from its tokens alone."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from kvcluster import ModelSpec, Request

KV = list[tuple[torch.Tensor, torch.Tensor]]

BLOCK = 16
LAYERS, HEADS, HEAD_DIM, VOCAB_SIZE = 2, 2, 32, 50_000
PAGE_BYTES = LAYERS * 2 * BLOCK * HEADS * HEAD_DIM * 2
MAX_BLOCKS = 40
_SYSTEM_BLOCKS = 4
_WORDS = np.arange(PAGE_BYTES // 8, dtype=np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def soak_model() -> ModelSpec:
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "hidden_size": HEADS * HEAD_DIM,
        "vocab_size": VOCAB_SIZE,
        "dtype": "bfloat16",
    }
    return ModelSpec.from_hf(config, weights="soak")


@dataclass(frozen=True)
class Prompt:
    request: Request
    num_tokens: int
    """Those in whole blocks. The request has one more."""
    content: NDArray[np.uint8]
    """By layer, K or V, and token."""

    @classmethod
    def of(cls, conversation: int, num_blocks: int) -> "Prompt":
        """Conversations start with one of a few system prompts, under one of two salts."""
        system, tenant = conversation % 3, conversation % 2
        blocks = np.arange(num_blocks)
        speaker = np.where(blocks < _SYSTEM_BLOCKS, system, 3 + conversation)
        tokens = np.zeros((num_blocks, BLOCK), np.int64)
        tokens[:, 0], tokens[:, 1] = np.divmod(speaker, VOCAB_SIZE)
        # Not the block's hash, so that a hasher that merged two prefixes would be caught too.
        names = ((speaker * MAX_BLOCKS + blocks) * 2 + tenant).astype(np.uint64)
        words = (names[:, None] * np.uint64(len(_WORDS)) + _WORDS + np.uint64(1)) * _ODD
        pages = (words ^ (words >> np.uint64(29))).view(np.uint8)
        content = pages.reshape(num_blocks, LAYERS, 2, BLOCK, -1).transpose(1, 2, 0, 3, 4)
        return cls(
            Request(np.append(tokens, 0), salt=f"tenant-{tenant}"),
            num_blocks * BLOCK,
            np.ascontiguousarray(content).reshape(LAYERS, 2, num_blocks * BLOCK, -1),
        )

    @classmethod
    def draw(cls, rng: random.Random, num_conversations: int) -> "Prompt":
        """A few conversations are hot, and the rest keep pushing each other out."""
        return cls.of(int(num_conversations * rng.random() ** 3), rng.randint(1, MAX_BLOCKS))

    def kv(self) -> KV:
        return as_kv(self.content)

    def wrong_bytes(self, loaded: NDArray[np.uint8], num_tokens: int) -> int:
        return int(np.count_nonzero(loaded[:, :, :num_tokens] != self.content[:, :, :num_tokens]))


def as_kv(content: NDArray[np.uint8]) -> KV:
    """Views, so that a load fills `content`."""
    planes = torch.from_numpy(content).view(torch.bfloat16).unflatten(-1, (HEADS, HEAD_DIM))
    return [(layer[0], layer[1]) for layer in planes]
