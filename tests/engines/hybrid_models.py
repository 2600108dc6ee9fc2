"""Tiny random float32 models with windows, MLA and states, from the real classes."""

import copy

import torch

from kvcluster import ModelSpec
from tests.engines.models import build_model, cache_of

WINDOW = 21  # its tail is two blocks, most of one of which transformers crops
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_MLA = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
_MLA |= {"v_head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 2, "head_dim": 4}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _LINEAR | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
SERVED = {
    "mistral": {"sliding_window": WINDOW},
    "gemma3_text": _MIXED,
    "gemma3n_text": _MIXED
    | {
        "num_hidden_layers": 4,
        "layer_types": _MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 1000,
        "hidden_size_per_layer_input": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gpt_oss": _MIXED | _EXPERTS,
    "llama4_text": _EXPERTS
    | {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32},
    "deepseek_v3": _MLA,
    "qwen3_next": _DELTA | {"mlp_only_layers": [0, 1]},
    "qwen3_5_text": _DELTA,
    "kimi_linear": _MLA
    | _LINEAR
    | {"linear_num_heads": 2, "linear_head_dim": 8, "mlp_layer_types": ["dense"] * 2},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA2
    | _EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*-",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
}
REFUSED = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "mamba": {},
    "falcon_mamba": {},
    "deepseek_v32": _MLA | {"index_n_heads": 2, "index_head_dim": 8},
}


def build_hybrid(kind):
    fields = copy.deepcopy((SERVED | REFUSED)[kind])
    model = build_model(
        dtype=torch.float32, model_type=kind, initializer_range=0.1, pad_token_id=None, **fields
    )
    # As initialised, a state fades so fast that losing it would hardly move the logits.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
        elif name.endswith("dt_bias"):
            weight.data.fill_(-1)
        elif name.endswith("conv1d.weight"):
            weight.data.normal_(std=0.5)
    return model


def spec_of(model):
    return ModelSpec.from_hf(model.config.to_dict(), dtype=model.dtype, weights="v1")


def cache_tensors(output):
    """Every key, value and state that the call's cache ended with."""
    found = []
    for layer in cache_of(output).layers:
        found += [getattr(layer, name, None) for name in ("keys", "values")]
        for name in ("conv_states", "recurrent_states"):
            found += getattr(layer, name, {}).values()
    return [each for each in found if each is not None]


def assert_same_output(ours, plain):
    assert torch.equal(ours.sequences, plain.sequences)
    torch.testing.assert_close(ours.logits, plain.logits, atol=1e-5, rtol=0)
    torch.testing.assert_close(cache_tensors(ours), cache_tensors(plain), atol=1e-4, rtol=0)
