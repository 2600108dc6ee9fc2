"""DeepSeek-V4 for any processor, since vLLM's CPU kernels for it need AVX-512.

The caches, their groups and their block tables are vLLM's own. The arithmetic is a stand-in that
writes each cache where the model does, and reads every byte that a prefix hit must restore.
"""

from types import SimpleNamespace

import torch
from torch import nn
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.cpu import model
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadataBuilder
from vllm.v1.worker.cpu_worker import CPUWorker

_SCALE = 32  # one unit of a value, in a cache of bytes


class _Cache:
    """One request's entries in one layer's cache, numbered from the start of the request."""

    def __init__(self, layer, block_table):
        self._pages, self._table = layer.kv_cache, block_table.long()
        self._is_bytes = self._pages.dtype == torch.uint8

    def _slots(self, entries):
        return self._table[entries // self._pages.shape[1]], entries % self._pages.shape[1]

    def write(self, entries, values):
        values = values[:, torch.arange(self._pages.shape[-1]) % values.shape[-1]]
        if self._is_bytes:
            values = (values * _SCALE + 128).round().clamp(0, 255)
        self._pages[self._slots(entries)] = values.to(self._pages.dtype)

    def attend(self, queries, entries, is_visible):
        values = self._pages[self._slots(entries)].float()
        if self._is_bytes:
            values = (values - 128) / _SCALE
        width = queries.shape[-1]
        values = nn.functional.pad(values, (0, -values.shape[-1] % width))
        values = values.unflatten(1, (-1, width)).mean(1)
        # Unless it is flipped, a query matches its own entry and overlooks the others.
        scores = (queries.flip(-1) @ values.T / width**0.5).masked_fill(~is_visible, -torch.inf)
        return nn.functional.rms_norm(scores.softmax(-1).nan_to_num() @ values, (width,))

    def slide(self, queries, positions, window):
        """Stores an entry for each token, and attends to the window that ends at it."""
        self.write(positions, queries)
        entries = torch.arange(max(0, positions[0] - window + 1), positions[-1] + 1)
        ages = positions[:, None] - entries
        return self.attend(queries, entries, (ages >= 0) & (ages < window))

    def compress(self, queries, positions, ratio):
        """Stores an entry for each `ratio` tokens, and attends to all that are complete."""
        is_last = (positions + 1) % ratio == 0
        self.write(positions[is_last] // ratio, queries[is_last])
        entries = torch.arange((positions[-1] + 1) // ratio)
        return self.attend(queries, entries, entries < (positions[:, None] + 1) // ratio)


class _Layer(nn.Module):
    use_fused_mhc = False

    def __init__(self, vllm_config, prefix, **options):
        super().__init__()
        # This declares the layer's caches. Outside the module tree, its weights are never packed.
        self._declared = (model.DeepseekV4CPUAttention(vllm_config, f"{prefix}.attn", **options),)
        hidden = vllm_config.model_config.hf_config.hidden_size
        self.mix = nn.Parameter(torch.empty(hidden, hidden))

    def forward(self, streams, positions, *_):
        metadata = get_forward_context().attn_metadata
        if metadata:
            queries = nn.functional.rms_norm(streams[:, 0].float(), streams.shape[-1:])
            requests = metadata[self._declared[0].swa_cache_layer.prefix].token_to_req_indices
            for request in requests.unique():
                rows = requests == request
                read = self._attend(queries[rows], positions[rows], metadata, request)
                streams[rows] += (read @ self.mix.float())[:, None].to(streams.dtype)
        return streams, None, None, None

    def _attend(self, queries, positions, metadata, request):
        (attention,) = self._declared

        def cache(layer, table_of=None):
            return _Cache(layer, metadata[(table_of or layer).prefix].block_table[request])

        total = cache(attention.swa_cache_layer).slide(queries, positions, attention.window_size)
        compressed = [(attention.compressor, attention)] if attention.compressor else []
        if attention.indexer:
            compressed.append((attention.indexer.compressor, attention.indexer.k_cache))
        for compressor, layer in compressed:
            state = compressor.state_cache
            pooled = cache(state).slide(queries, positions, state.sliding_window)
            # The indexer's keys are in the attention's group, so they share its block table.
            total += cache(layer, attention).compress(pooled, positions, attention.compress_ratio)
            total += pooled
        return total


class _FirstStream(nn.Module):
    def forward(self, streams, *_):
        return streams[:, 0]


def _draw_weights(self, weights):
    """The checkpoint holds only a seed."""
    generator = torch.Generator().manual_seed(int(dict(weights)["seed"]))
    for name, weight in self.named_parameters():
        weight.data.normal_(1 if "norm" in name else 0, 0.1, generator=generator)


def _build_window_metadata(self, common_prefix_len, common_attn_metadata, **_):
    """vLLM's builder also lists each token's window, which takes an interpreter 10 ms a token."""
    return SimpleNamespace(
        block_table=common_attn_metadata.block_table_tensor,
        token_to_req_indices=torch.repeat_interleave(common_attn_metadata.query_start_loc.diff()),
    )


class DeepseekV4Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        model.DeepseekV4DecoderLayer = _Layer
        model.HCHeadOp = _FirstStream
        model.DeepseekV4ForCausalLM.load_weights = _draw_weights
        DeepseekSparseSWAMetadataBuilder.build = _build_window_metadata
        super().__init__(*arguments, **options)
