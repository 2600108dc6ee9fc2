"""Tiny random checkpoints from the real classes, whose output depends strongly on the context."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN = 128
_COMMON = {"vocab_size": 1000, "hidden_size": HIDDEN, "intermediate_size": 128, "head_dim": 32}
_COMMON |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_COMMON |= {"max_position_embeddings": 1024, "initializer_range": 0.2, "pad_token_id": 0}
_COMMON |= {"bos_token_id": 1, "eos_token_id": 2}
WINDOW = 48
FIELDS = {
    "llama": {},
    "gemma3_text": {
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 32,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "conv_dim": HIDDEN,
        "block_dim": HIDDEN,
    },
    "deepseek_v3": {
        "kv_lora_rank": 512,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "head_dim": 64,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
    },
}
_prompts = random.Random(0)


def write_model(folder, kind="llama", seed=0):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_COMMON | FIELDS[kind])
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return folder


def write_adapter(folder, model, seed, targets=("q_proj", "v_proj")):
    torch.manual_seed(seed)
    config = LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder)
    return str(folder)


def fresh_prompt(num_tokens):
    return [_prompts.randrange(3, 1000) for _ in range(num_tokens)]


def assert_same(answer, cold):
    """A prefill that is cut elsewhere rounds differently."""
    assert answer.tokens == cold.tokens
    assert answer.logprobs == pytest.approx(cold.logprobs, abs=2e-4)
