"""Adapters, prompts and comparisons for the models of families.py."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

_prompts = random.Random(0)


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
