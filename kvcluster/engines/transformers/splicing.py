"""KV for a prompt's start, put together from pieces and then recomputed at chosen positions."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from kvcluster.engines.transformers.base_model import unwrap
from kvcluster.engines.transformers.caches import CACHE_ARGUMENT, Tensors

# Layer 0's keys depend on no other token, so this is the first that can show a deviation.
CHECK_LAYER = 1
# Tokens in one forward pass. It bounds the mask, which has a row for each.
_ROWS = 1024


class _LayerReachedError(Exception):
    """Ends a forward pass that has written all the layers it was run for."""


class _ScatterCache(DynamicCache):  # type: ignore[misc]
    """Writes a pass's KV at its tokens' positions, in place of appending it."""

    def __init__(self, kv: Sequence[Tensors], positions: torch.Tensor, last_layer: int) -> None:
        super().__init__()
        self.num_visible = int(positions[-1]) + 1
        self._kv = kv
        self._positions = positions
        self._last_layer = last_layer

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Tensors:
        for held, new in zip(self._kv[layer_idx], (key_states, value_states), strict=True):
            held.index_copy_(2, self._positions, new)
        if layer_idx == self._last_layer:
            raise _LayerReachedError
        return tuple(held[:, :, : self.num_visible] for held in self._kv[layer_idx])


class Splice:
    """`kv` has room for `ids`, and holds the exact KV of the first `num_exact`."""

    def __init__(
        self, model: Any, ids: torch.Tensor, kv: Sequence[Tensors], num_exact: int
    ) -> None:
        self._decoder = unwrap(model)[0].base_model
        self._ids = ids.to(model.device)
        self._kv = kv
        self._num_exact = num_exact
        self._is_moved = torch.zeros(ids.shape[1], dtype=torch.bool, device=model.device)

    def place(self, document: Sequence[Tensors], span: range) -> None:
        """Puts KV that was computed at position 0 at `span`, sparing what is exact already."""
        first = max(span.start, self._num_exact)
        source, target = slice(first - span.start, len(span)), slice(first, span.stop)
        # Not the model's own cosines: YaRN scales them, and the keys have that scale already.
        angles = self._decoder.rotary_emb.inv_freq.cpu().double() * span.start
        cos, sin = (each.float().to(self._ids.device) for each in (angles.cos(), angles.sin()))
        for (keys, values), (from_keys, from_values) in zip(self._kv, document, strict=True):
            x, y = from_keys[:, :, source].float().chunk(2, -1)
            keys[:, :, target] = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
            values[:, :, target] = from_values[:, :, source]
        if span.start == 0:
            self._num_exact = max(self._num_exact, span.stop)
        else:
            self._is_moved[target] = True

    @torch.no_grad()
    def mend(self, share: float) -> tuple[int, int]:
        """Computes the gaps, and this share of the moved tokens. Counts those kept and redone."""
        moved = self._is_moved.nonzero().flatten()
        num_redone = round(share * len(moved))
        wanted = ~self._is_moved
        wanted[: self._num_exact] = False
        if num_redone:
            wanted[moved[self._deviations(moved).topk(num_redone).indices]] = True
        self._compute(wanted.nonzero().flatten(), len(self._kv) - 1)
        return len(moved) - num_redone, num_redone

    def _deviations(self, moved: torch.Tensor) -> torch.Tensor:
        """Leaves every token's KV exact up to the layer that it compares."""
        layer = min(CHECK_LAYER, len(self._kv) - 1)
        keys = self._kv[layer][0]
        stale = keys[:, :, moved].float()
        rest = torch.arange(self._num_exact, self._ids.shape[1], device=moved.device)
        self._compute(rest, layer)
        return (keys[:, :, moved].float() - stale).square().sum((0, 1, 3))

    def _compute(self, positions: torch.Tensor, last_layer: int) -> None:
        """`positions` ascend, and so every slot that a pass can see has been written."""
        dtype = self._decoder.dtype
        for rows in positions.split(_ROWS) if len(positions) else ():
            cache = _ScatterCache(self._kv, rows, last_layer)
            is_later = torch.arange(cache.num_visible, device=rows.device) > rows[:, None]
            mask = torch.zeros_like(is_later, dtype=dtype)
            with contextlib.suppress(_LayerReachedError):
                self._decoder(
                    input_ids=self._ids[:, rows],
                    position_ids=rows[None],
                    attention_mask=mask.masked_fill_(is_later, torch.finfo(dtype).min)[None, None],
                    use_cache=True,
                    **{CACHE_ARGUMENT: cache},
                )
