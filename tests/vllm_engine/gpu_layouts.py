"""The KV caches of models that no CPU runs, as vLLM 0.36 itself groups and allocates them."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch
from transformers import AutoConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from tests.vllm_engine.engines import SETTINGS

_SMALL = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# For each model: its type in transformers, the fields of its config, and the engine's settings.
MODELS = {
    "deepseek_v32": (
        "deepseek_v32",
        {
            "architectures": ["DeepseekV32ForCausalLM"],
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            "first_k_dense_replace": 2,
        },
        {"block_size": 64, "kv_cache_dtype": "fp8_ds_mla"},
    ),
    "minimax_m3": (
        "minimax_m3_vl_text",
        {
            "architectures": ["MiniMaxM3SparseForCausalLM"],
            "layer_types": ["full_attention", "minimax_m3_sparse"],
            "mlp_layer_types": ["dense", "dense"],
            "dense_intermediate_size": 128,
        },
        {"block_size": 128},
    ),
    "qwen3_next_mtp": (
        "qwen3_next",
        {
            "architectures": ["Qwen3NextForCausalLM"],
            "num_hidden_layers": 4,
            "num_key_value_heads": 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "num_nextn_predict_layers": 1,
            "num_experts": 2,
            "num_experts_per_tok": 1,
        },
        {"block_size": 16, "speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
    ),
}


def allocate(name, folder, **overrides):
    """Returns `(vllm_config, kv_cache_config, kv_caches)`, as a worker's connector gets them.

    It starts an engine's core in this process, with attention backends that GPUs use, and
    never runs the model. `overrides` are further `LLM(...)` settings.
    """
    kind, fields, settings = MODELS[name]
    AutoConfig.for_model(kind, **_SMALL | fields).save_pretrained(folder)
    common = {"model": str(folder), "load_format": "dummy", "dtype": "bfloat16"}
    common["max_num_batched_tokens"] = SETTINGS["max_model_len"]
    with _pretending_gpu():
        config = EngineArgs(**SETTINGS | common | settings | overrides).create_engine_config()
        core = EngineCore(config, UniProcExecutor, collect_stats=False)
        runner = core.model_executor.driver_worker.worker.model_runner
        return config, runner.kv_cache_config, runner.kv_caches_by_layer


@contextmanager
def _pretending_gpu():
    # MiniMax-M3 imports torchvision and CUTLASS through these, which have no say in its caches.
    kernels = mock.MagicMock(**{"dense_gemm1_mxfp8.can_fuse_gemm1.return_value": False})
    sys.modules.setdefault("vllm.models.minimax_m3.nvidia.ops", kernels)
    sys.modules.setdefault("vllm.models.minimax_m3.common.mm_preprocess", mock.MagicMock())
    with (
        mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(_choose_worker)),
        mock.patch.object(CpuPlatform, "get_attn_backend_cls", staticmethod(_choose_backend)),
        mock.patch.object(AttentionGroup, "create_metadata_builders"),
        mock.patch.object(torch.accelerator, "current_device_index", return_value=0),
    ):
        init_workspace_manager(torch.device("cpu"))
        try:
            yield
        finally:
            reset_workspace_manager()
            cleanup_dist_env_and_memory()


def _choose_worker(config):
    config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"


def _choose_backend(selected_backend, attn_selector_config, **_):
    backends = AttentionBackendEnum
    is_sparse = attn_selector_config.use_sparse
    return (backends.FLASHMLA_SPARSE if is_sparse else backends.TRITON_ATTN).get_path()
