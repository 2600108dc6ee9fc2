"""Tiny random checkpoints of each kind of model, whose output depends on every cached block."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.vllm_engine.engines import BLOCK

HIDDEN = 128
WINDOW = 48
CHUNK = 3 * BLOCK
_WORKERS = "tests.vllm_engine.cpu_workers"
# With its own CPU operators, vLLM's answers for some models differ from those of transformers.
_TORCH_OPERATORS = {"compilation_config": {"custom_ops": ["none"]}}
_COMMON = {
    "vocab_size": 1000,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # With larger weights, attention settles on a few tokens and overlooks whole blocks.
    "initializer_range": 0.1,
    # With tied weights, a random Gemma repeats its last token whatever the context is.
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FIELDS = {
    "gemma3_text": {
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 32,
    },
    # Global heads are twice as wide, and the last two layers read the first two layers' KV.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": 1000,
        "hidden_size_per_layer_input": 16,
    },
    "llama4_text": {
        "attention_chunk_size": CHUNK,
        "no_rope_layers": [1, 0],
        "intermediate_size_mlp": 128,
        "interleave_moe_layer_step": 4,  # so no layer has experts
        "num_local_experts": 2,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "conv_dim": HIDDEN,
        "block_dim": HIDDEN,
        "tie_word_embeddings": True,  # vLLM ties them whatever the config says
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


def write_model(folder, kind="llama", seed=0, **fields):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_COMMON | _FIELDS.get(kind, {}) | fields)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if kind == "gemma4_text":  # it does not scale attention scores, so its norms must
        for name, weight in model.named_parameters():
            if name.endswith("q_norm.weight"):
                weight.data *= len(weight) ** -0.5
    model.save_pretrained(folder)
    return Path(folder)


def _edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def _projection():
    """Returns the weights with which a draft mixes a token's embedding and a hidden state."""
    return torch.randn(HIDDEN, 2 * HIDDEN) * _COMMON["initializer_range"]


def _plain(kind, fields=None, **settings):
    return lambda folder: (write_model(folder, kind, **fields or {}), dict(settings))


def _with_eagle(kind, **settings):
    def write(folder):
        draft = write_model(folder / "draft", seed=1, num_hidden_layers=1)
        path = draft / "model.safetensors"
        weights = {
            name.removeprefix("model."): weight
            for name, weight in load_file(path).items()
            if ".layers." in name and "input_layernorm" not in name
        }
        save_file(weights | {"fc.weight": _projection()}, path)
        speculation = {"method": "eagle", "model": str(draft), "num_speculative_tokens": 1}
        return write_model(folder / "target", kind), settings | {"speculative_config": speculation}

    return write


def _write_mimo(folder):
    """MiMo is a Qwen 2 with one more layer, which predicts the token after the next."""
    path = write_model(folder, "qwen2", num_hidden_layers=3) / "model.safetensors"
    draft = "model.mtp_layers.0."
    weights = {
        name.replace("model.layers.2.", draft): weight for name, weight in load_file(path).items()
    }
    weights[f"{draft}input_proj.weight"] = _projection()
    for norm in ("token", "hidden", "final"):
        weights[f"{draft}{norm}_layernorm.weight"] = torch.ones(HIDDEN)
    save_file(weights, path)
    _edit_config(
        folder,
        architectures=["MiMoForCausalLM"],
        num_hidden_layers=2,
        num_nextn_predict_layers=1,
        layer_types=None,
    )
    return folder, {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


def _write_deepseek_v4(folder):
    """It has one layer that compresses 4 tokens into an entry, and one that compresses 128."""
    fields = _COMMON | {
        "architectures": ["DeepseekV4ForCausalLM"],
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "head_dim": 512,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "q_lora_rank": 32,
        "o_groups": 1,
        "o_lora_rank": 32,
        "index_n_heads": 1,
        "hc_mult": 1,
    }
    AutoConfig.for_model("deepseek_v4", **fields).save_pretrained(folder)
    save_file({"seed": torch.tensor(0)}, folder / "model.safetensors")
    return folder, {
        "worker_cls": "tests.vllm_engine.deepseek_v4.DeepseekV4Worker",
        "block_size": 256,
        "max_num_batched_tokens": 256,
        "kv_cache_dtype": "fp8_ds_mla",
    }


_write_context_parallel = _plain(
    "llama",
    {"num_key_value_heads": 1},  # ranks split a head's tokens only where they would share the head
    tensor_parallel_size=2,
    decode_context_parallel_size=2,
    worker_cls=f"{_WORKERS}.ContextParallelWorker",
)


def _pooling(method, **settings):
    def write(folder):
        write_model(folder)
        # vLLM starts no pooling model without a tokenizer.
        words = WordLevel({str(token): token for token in range(_COMMON["vocab_size"])}, "0")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
        return folder, settings | {
            "runner": "pooling",
            "convert": "embed",
            "pooler_config": {"pooling_type": method},
            "skip_tokenizer_init": False,
        }

    return write


@dataclass(frozen=True)
class Family:
    # Takes an empty folder. Returns the model's path, and what to lay over engines.SETTINGS.
    write: Callable[[Path], tuple[Path, dict]]
    # Tokens in the scheduler's block, which is the unit of a prefix hit.
    block: int = BLOCK


FAMILIES = {
    "tensor_parallel": Family(_plain("llama", tensor_parallel_size=2)),
    "eagle": Family(_with_eagle("llama")),
    "pipeline": Family(_plain("llama", {"num_hidden_layers": 3}, pipeline_parallel_size=2)),
    "gemma4": Family(_plain("gemma4_text"), block=2 * BLOCK),
    "llama4": Family(_plain("llama4_text")),
    "deepseek_v4": Family(_write_deepseek_v4, block=256),
    "mtp": Family(_write_mimo),
    "context_parallel": Family(_write_context_parallel, block=2 * BLOCK),
    "gemma3": Family(_plain("gemma3_text")),
    "lfm2": Family(_plain("lfm2", prefix_cache_retention_interval=None, **_TORCH_OPERATORS)),
    "deepseek_v3": Family(_plain("deepseek_v3", **_TORCH_OPERATORS), block=16),
    "lfm2_eagle": Family(
        _with_eagle("lfm2", worker_cls=f"{_WORKERS}.SpeculativeConvWorker", **_TORCH_OPERATORS)
    ),
    # A mean needs every token's hidden state in one step, so any prefix hit is an error.
    "mean_pooling": Family(
        _pooling("MEAN", enable_prefix_caching=False, max_num_batched_tokens=1024)
    ),
    "last_pooling": Family(_pooling("LAST")),
}
