"""Small things that tests are built from."""

import dataclasses
import time
import uuid

import torch

from kvcluster import ModelSpec, Request
from kvcluster.model.groups import LayerGroup, StateTensor

BLOCK = 16
TINY_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "vocab_size": 1000,
    "dtype": "bfloat16",
}
TINY_PAGE_BYTES = 2048


def tiny_model(weights="v1", **changes):
    return ModelSpec.from_hf(TINY_CONFIG | changes, weights=weights)


def fresh_request(num_tokens):
    """A request that no other test has saved."""
    return Request([n % 1000 for n in range(num_tokens)], salt=uuid.uuid4().hex)


def random_kv(worker, num_tokens, seed=0):
    """Every bit pattern, NaNs too, so that only an exact copy compares equal."""
    generator = torch.Generator().manual_seed(seed)
    kv = worker.empty_kv(num_tokens)
    for layer in kv:
        for tensor in layer:
            raw = tensor.view(torch.uint8)
            raw.copy_(torch.randint(256, raw.shape, dtype=torch.uint8, generator=generator))
    return kv


def kv_bytes(kv, num_tokens):
    tensors = (tensor[:num_tokens].contiguous() for layer in kv for tensor in layer)
    return b"".join(each.view(torch.uint8).cpu().numpy().tobytes() for each in tensors)


def eventually(condition, timeout_s=60):
    """Waits for a truthy result and returns it. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def model_with(*groups, dtype="bfloat16"):
    """A model with exactly these layer groups."""
    num_layers = 1 + max(layer for group in groups for layer in group.layers)
    return dataclasses.replace(
        tiny_model(), groups=groups, num_layers=num_layers, dtype=dtype, config_digest=""
    )


def full(*layers, heads=2):
    return LayerGroup(kind="full", layers=layers, kv_heads=heads, head_dim=8, v_head_dim=8)


def windowed(*layers, window=40):
    return LayerGroup(
        kind="window", layers=layers, window=window, kv_heads=2, head_dim=8, v_head_dim=4
    )


def mla(*layers):
    return LayerGroup(kind="mla", layers=layers, head_dim=16, v_head_dim=8)


def recurrent(*layers):
    conv = StateTensor(role="conv", shape=(4, 6), dtype="bfloat16", parts=((2, 2),))
    temporal = StateTensor(role="temporal", shape=(2, 4, 4), dtype="float32", parts=((2, 1),))
    return LayerGroup(kind="state", layers=layers, states=(conv, temporal))


def checked_load(worker, request, kv):
    """The tokens loaded, having checked their bytes against `kv`."""
    loaded = worker.empty_kv(len(request.tokens))
    num_tokens = worker.load(request, loaded)
    assert kv_bytes(loaded, num_tokens) == kv_bytes(kv, num_tokens)
    return num_tokens


def saved_prompt(worker, num_blocks, seed=0):
    """A fresh request that can load so many blocks, and the KV that the worker saved for it."""
    request, kv = fresh_request(num_blocks * BLOCK + 1), random_kv(worker, num_blocks * BLOCK, seed)
    worker.save(request, kv)
    return request, kv
