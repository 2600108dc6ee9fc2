"""The identity of a loaded model: a digest that names it, and a stamp that shows it changed."""

import hashlib
import json
import weakref
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from kvcluster.errors import ModelError, one_line

# Any other field counts: one too many costs a miss, and one too few a wrong byte.
_INERT_CONFIG_FIELDS = frozenset(
    """
    _name_or_path _commit_hash architectures transformers_version transformers.js_config
    dtype torch_dtype use_cache return_dict output_attentions output_hidden_states
    bos_token_id eos_token_id pad_token_id id2label label2id task_specific_params
    """.split()  # noqa: SIM905
)
_NUM_SAMPLES = 16
_CHUNK_BYTES = 32 << 20
_DIGEST_THREADS = 8


@dataclass(frozen=True)
class Stamp:
    """Equal to a later one unless the model changed. It keeps no weight alive."""

    config: str
    classes: list[type]
    tensors: list[tuple[object, ...]]
    samples: list[bytes]
    """A few elements of each tensor, since torch does not count a write through `.data`."""
    devices: frozenset[torch.device]


def take_stamp(model: Any) -> Stamp:
    classes, devices = [], set()
    marks: list[tuple[object, ...]] = []
    samples: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
    for module in model.modules():
        classes.append(type(module))
        for _, tensor in _own_tensors(module):
            plain, device = tensor.detach(), tensor.device
            devices.add(device)
            writes = None if tensor.is_inference() else tensor._version
            if type(plain) is not torch.Tensor or plain.is_meta:  # no storage that we can read
                marks.append((id(tensor), writes))
                continue
            # The reference tells a new storage from a freed one at the same address.
            storage = weakref.ref(plain.untyped_storage())
            marks.append((storage, plain.data_ptr(), writes, plain.dtype, plain.stride()))
            samples[device, plain.dtype].append(_sample(plain))
    sampled = [_as_bytes(torch.cat(each)).cpu().numpy().tobytes() for each in samples.values()]
    return Stamp(_config_text(model), classes, marks, sampled, frozenset(devices))


def digest_model(model: Any) -> str:
    """The same in every process that loaded the same model, from whatever path."""
    classes = {}
    tensors: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules():
        classes[path] = type(module).__qualname__
        tensors |= {f"{path}.{name}": tensor for name, tensor in _own_tensors(module)}
    try:
        # Quantised layers keep their scales outside their parameters, but do save them.
        tensors |= {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
        with ThreadPoolExecutor(_DIGEST_THREADS) as threads:
            digests = dict(zip(tensors, threads.map(_digest_tensor, tensors.values()), strict=True))
    except Exception as error:
        raise ModelError(
            f"cannot read the model's weights ({one_line(error)}); "
            "pass weights= with a version that changes whenever they do"
        ) from error
    text = json.dumps([_config_text(model), classes, digests], sort_keys=True)
    return f"loaded:{hashlib.sha256(text.encode()).hexdigest()}"


def _config_text(model: Any) -> str:
    fields = {k: v for k, v in model.config.to_dict().items() if k not in _INERT_CONFIG_FIELDS}
    fields["attn_implementation"] = model.config._attn_implementation
    return json.dumps(fields, sort_keys=True, default=str)


def _own_tensors(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    # RoPE that varies with the length rewrites its frequencies from `original_inv_freq` as it runs.
    rope_varies = module.__dict__.get("rope_type") in ("dynamic", "longrope")
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and not (rope_varies and name in ("inv_freq", "long_inv_freq")):
            yield name, tensor


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.numel()
    if not tensor.is_contiguous():  # stay within its storage, in whatever order that is
        stored = tensor.untyped_storage().nbytes() // tensor.element_size()
        size = min(size, stored - int(tensor.storage_offset()))
    count = min(size, _NUM_SAMPLES)
    return tensor.as_strided((count,), (max(size - 1, 1) // max(count - 1, 1),))


def _digest_tensor(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    for chunk in _as_bytes(tensor.detach()).split(_CHUNK_BYTES):
        digest.update(chunk.cpu().numpy().data)
    return digest.hexdigest()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
