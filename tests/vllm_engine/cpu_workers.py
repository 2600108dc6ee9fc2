"""Makes vLLM on a CPU schedule as on a GPU, and stands in for kernels that only GPUs have."""

import ctypes
import functools
import gc
import os

import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.utils import KVBlockZeroer

_WORD = 4  # bytes in the unit of KVBlockZeroer's strides and sizes


def imitate_gpu(async_scheduling=True):
    """Undoes the restrictions of vLLM's CPU platform. Call it once, before `LLM(...)`.

    The platform turns off async scheduling. On a processor without AMX, it also turns off prefix
    caching and chunked prefill for MLA.
    """
    restrict = CpuPlatform.check_and_update_config

    def keep_scheduling(config):
        scheduler, cache = config.scheduler_config, config.cache_config
        kept = [
            (scheduler, "enable_chunked_prefill"),
            (scheduler, "max_num_batched_tokens"),
            (cache, "enable_prefix_caching"),
        ]
        if async_scheduling:
            kept.append((scheduler, "async_scheduling"))
        values = [getattr(*each) for each in kept]
        restrict(config)
        for each, value in zip(kept, values, strict=True):
            setattr(*each, value)
        # A spawned rank would import vLLM again, which is most of its start.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(keep_scheduling)
    _cast_triton_masks()


@functools.cache
def _cast_triton_masks():
    """Triton's interpreter makes integers of some masks, and then refuses them."""
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def cast(mask):
        return TensorHandle(mask.data.astype(bool), mask.dtype)

    def masked_load(builder, pointers, mask, *rest):
        return load(builder, pointers, cast(mask), *rest)

    def masked_store(builder, pointers, values, mask, *rest):
        return store(builder, pointers, values, cast(mask), *rest)

    InterpreterBuilder.create_masked_load = masked_load
    InterpreterBuilder.create_masked_store = masked_store


def speed_up():
    """Skips work that no test looks at. Call it before `LLM(...)`."""
    # vLLM collects garbage several times while it starts, and would scan every module each time.
    gc.freeze()
    # A new interpreter would import vLLM to inspect each architecture that it has not cached.
    registry._run_in_subprocess = lambda function: function()
    # Tensor parallelism compiles a few functions on first use, even under enforce_eager.
    torch.compiler.set_stance("force_eager")
    KVBlockZeroer.zero_block_ids = _zero_blocks


def _zero_blocks(zeroer, block_ids):
    """Clears the same bytes as vLLM's kernel, which takes seconds to interpret."""
    if zeroer._meta is None:
        return
    addresses, strides, sizes = (each.tolist() for each in zeroer._meta[:3])
    for address, stride, size in zip(addresses, strides, sizes, strict=True):
        for block in block_ids:
            ctypes.memset(address + block * stride * _WORD, 0, size * _WORD)


def keep_weights_visible():
    """Leaves each linear layer's weight in its parameter, as on a GPU. oneDNN would take it."""
    layer_utils.check_cpu_sgl_kernel = lambda *_: False
    operators = getattr(layer_utils, "cpu_ops", None) or layer_utils.ops
    operators._supports_onednn = False


def watch_draft(llm):
    """Starts to record for `draft_outputs`, in an engine with one rank."""
    worker = _worker(llm)
    worker.draft_outputs = outputs = []

    def record(_module, _arguments, output):
        hidden = output[0] if isinstance(output, tuple) else output
        outputs.append(hidden[0].tolist())

    worker.model_runner.speculator.model.register_forward_hook(record)


def draft_outputs(llm):
    """Returns the draft's first hidden state in each of its passes since the last call.

    The target verifies every proposal, so wrong KV in a draft layer changes no answer.
    """
    outputs = _worker(llm).draft_outputs
    taken, outputs[:] = outputs[:], []
    return taken


def _worker(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


class _ContextParallelAttention(CPUAttentionBackendImpl):
    """Each rank stores its share of the tokens, and gathers the other shares to attend."""

    can_return_lse_for_decode = True  # vLLM asks for this, though gathering needs no such merge

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._interleave = get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        block_size = kv_cache.shape[2]
        is_local = slot_mapping >= 0
        slots = slot_mapping[is_local]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)[is_local]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if attn_metadata is None:
            return output
        starts = attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            keys, values = self._gather(kv_cache, attn_metadata.block_table[request], length)
            positions = torch.arange(length)
            output[rows] = torch.nn.functional.scaled_dot_product_attention(
                query[rows].transpose(0, 1),
                keys,
                values,
                attn_mask=positions <= positions[rows.start - rows.stop :, None],
                scale=self.scale,
                enable_gqa=True,
            ).transpose(0, 1)
        return output

    def _gather(self, kv_cache, block_table, length):
        """Returns a request's keys and values from all ranks, each as [head, token, channel]."""
        group = get_dcp_group()
        num_blocks = -(-length // (kv_cache.shape[2] * group.world_size))
        local = kv_cache[block_table[:num_blocks]].transpose(0, 1).flatten(1, 2)
        runs = local.unflatten(1, (-1, self._interleave)).contiguous()
        return group.all_gather(runs, dim=2).flatten(1, 2)[:, :length].chunk(2, dim=-1)


class ContextParallelWorker(CPUWorker):
    """A `worker_cls` for decode context parallelism, which vLLM's CPU attention lacks."""

    def __init__(self, *arguments, **options):
        CPUAttentionBackend.get_impl_cls = staticmethod(lambda: _ContextParallelAttention)
        _cast_triton_masks()
        super().__init__(*arguments, **options)


def _convolve(layer, hidden_states, output):
    """A decode step leaves each of its tokens in the state, and the next skips those rejected."""
    metadata = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if metadata is None:
        return
    gate_in, gate_out, values = layer.in_proj(hidden_states)[0].chunk(3, dim=-1)
    states = layer.kv_cache[0].transpose(1, 2) if is_conv_state_dim_first() else layer.kv_cache[0]
    taps = layer.conv.weight[:, 0]
    reach, inputs, results = taps.shape[1] - 1, gate_in * values, []

    def extend(history, length):
        done = sum(map(len, results))
        tokens = torch.cat([history, inputs[done : done + length]])
        results.append((tokens.unfold(0, reach + 1, 1) * taps).sum(-1))
        return tokens

    is_verifying = metadata.num_accepted_tokens is not None
    for request in range(metadata.num_decodes):
        state = states[metadata.state_indices_tensor_d[request].flatten()[0]]
        first = metadata.num_accepted_tokens[request] - 1 if is_verifying else 0
        length = metadata.query_start_loc_d.diff()[request] if is_verifying else 1
        kept = extend(state[first : first + reach], length)[1:]
        state[: len(kept)] = kept
    for request in range(metadata.num_prefills):
        state = states[metadata.state_indices_tensor_p[request].flatten()[0], :reach]
        history = state if metadata.has_initial_states_p[request] else torch.zeros_like(state)
        state[:] = extend(history, metadata.query_start_loc_p.diff()[request])[-reach:]
    result = torch.cat(results)
    output[: len(result)] = layer.out_proj(gate_out[: len(result)] * result)[0]


class SpeculativeConvWorker(CPUWorker):
    """A `worker_cls` for LFM2 with a draft. vLLM's CPU convolution cannot verify proposals."""

    def __init__(self, *arguments, **options):
        ShortConv.forward = _convolve
        super().__init__(*arguments, **options)
