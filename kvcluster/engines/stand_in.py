"""An engine without a model, for replays. It makes its KV up, and checks what it loads."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from kvcluster.client.worker import Worker
from kvcluster.copy.paged import Layers
from kvcluster.keys.request import Request

_MIX = np.uint64(0x9E3779B97F4A7C15)


def serve(worker: Worker, request: Request, stamps: Sequence[int]) -> tuple[int, bool]:
    """Loads, then saves as many tokens as there are `stamps`, each with bytes made from its own.

    Returns the tokens loaded, and whether their bytes were right. Window and state layers are
    moved too, but hold zeros.
    """
    kv = worker.empty_kv(len(request.tokens))
    loaded, is_right = worker.load(request, kv), True
    for number, rows in enumerate(_whole_planes(worker, kv)):
        words = (np.asarray(stamps, np.uint64) * np.uint64(1024) + np.uint64(number + 1)) * _MIX
        made = torch.from_numpy(words.view(np.uint8).reshape(len(stamps), 8)).to(rows.device)
        made = made.repeat(1, -(-rows.shape[1] // 8))[:, : rows.shape[1]]
        is_right &= torch.equal(rows[:loaded], made[:loaded])
        rows[: len(stamps)] = made
    if len(stamps):
        worker.save(request, kv, tokens=len(stamps))
    return loaded, is_right


def _whole_planes(worker: Worker, kv: Layers) -> Iterator[torch.Tensor]:
    """As bytes by token, the tensors that a hit fills from its first token to its last."""
    groups = worker.model.groups
    partial = {n for group in groups if group.kind in ("window", "state") for n in group.layers}
    for number, layer in enumerate(kv):
        if number not in partial:
            yield from (each.view(torch.uint8).flatten(1) for each in layer if each.numel())
