"""Tiny random models from the real classes."""

import itertools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.builders import TINY_CONFIG

_LLAMA = {key: value for key, value in TINY_CONFIG.items() if key != "dtype"}
_LLAMA |= {"intermediate_size": 64, "head_dim": 8}
CONFIGS = {
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"model_type": "qwen2"},
    "qwen3": _LLAMA | {"model_type": "qwen3"},
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 1000},
}
EXACT = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
_seeds = itertools.count(1)


def build_model(kind="llama", dtype=torch.float16, **changes):
    """The same weights each time, and large enough that the context matters."""
    torch.manual_seed(0)
    fields = {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(**CONFIGS[kind] | fields | changes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def fresh_prompt(num_tokens):
    """One that no other test has used."""
    generator = torch.Generator().manual_seed(next(_seeds))
    return torch.randint(3, 1000, (1, num_tokens), generator=generator)


def cache_of(output):
    return output["cache"] if "cache" in output else output["past_key_values"]


def cache_bytes(output, num_tokens=None):
    tensors = (each for layer in cache_of(output).layers for each in (layer.keys, layer.values))
    return [
        each[:, :, :num_tokens].cpu().contiguous().view(torch.uint8).tolist() for each in tensors
    ]


def assert_identical(ours, plain):
    assert torch.equal(ours.sequences, plain.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(plain.logits))


def assert_resumed(ours, plain, num_tokens):
    """Loaded KV is exact. What follows is computed in other shapes, and so rounds otherwise."""
    assert type(ours) is type(plain)
    assert ours.keys() == plain.keys()
    assert cache_bytes(ours, num_tokens) == cache_bytes(plain, num_tokens)
    assert torch.equal(ours.sequences, plain.sequences)
    torch.testing.assert_close(ours.logits, plain.logits, atol=0.02, rtol=0)
