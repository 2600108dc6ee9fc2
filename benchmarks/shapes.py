"""The models whose pages the benchmarks move."""

from typing import NamedTuple

from kvcluster import ModelSpec

BLOCK_SIZE = 16
VOCAB_SIZE = 128_256


class Shape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int

    @property
    def page_bytes(self) -> int:
        """K and V, in bfloat16."""
        return BLOCK_SIZE * self.layers * 2 * self.kv_heads * self.head_dim * 2


LLAMA_8B = Shape(32, 8, 128)
SMALL = Shape(8, 2, 64)


def model_of(shape: Shape, weights: str = "benchmark") -> ModelSpec:
    config = {
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.kv_heads,
        "hidden_size": shape.kv_heads * shape.head_dim,
        "vocab_size": VOCAB_SIZE,
        "dtype": "bfloat16",
    }
    return ModelSpec.from_hf(config, weights=weights)
