"""The identity of a loaded model: a digest that names it, and a stamp that shows it changed.

Both cover the base model alone, so adding or switching a PEFT adapter changes neither.
"""

import hashlib
import json
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kvcluster.engines.transformers.base_model import base_modules
from kvcluster.engines.transformers.tensors import (
    as_bytes,
    checksum,
    digest_tensors,
    is_readable,
    sample,
)
from kvcluster.errors import ModelError, one_line

# Any other field counts: one too many costs a miss, and one too few a wrong byte.
_INERT_CONFIG_FIELDS = frozenset(
    """
    _name_or_path _commit_hash architectures transformers_version transformers.js_config
    dtype torch_dtype use_cache return_dict output_attentions output_hidden_states
    bos_token_id eos_token_id pad_token_id id2label label2id task_specific_params
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class WeightsStamp:
    """Shows whether the model changed. It keeps no weight alive."""

    config: str
    classes: list[type]
    tensors: list[tuple[object, ...]]
    samples: list[bytes]
    """A few elements of each tensor, since torch does not count a write through `.data`."""
    devices: frozenset[torch.device]
    merged: list[str]
    """The layers that have an adapter merged into them."""
    checksums: dict[str, list[bytes]] = field(compare=False)
    """Of each layer that PEFT has wrapped: a merge and an unmerge leave scattered roundings."""

    def holds_for(self, later: "WeightsStamp") -> bool:
        """`later` must have been taken with this one as its `earlier`."""
        return self == later and self.checksums.items() <= later.checksums.items()


def take_stamp(model: Any, earlier: WeightsStamp | None = None) -> WeightsStamp:
    classes, merged, devices = [], [], set()
    marks: list[tuple[object, ...]] = []
    samples: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
    checksums: dict[str, list[bytes]] = {}
    for path, module, wrappers in base_modules(model):
        classes.append(type(module))
        if any(vars(wrapper).get("merged_adapters") for wrapper in wrappers):
            merged.append(path)
        for _, tensor in _own_tensors(module):
            plain, device = tensor.detach(), tensor.device
            devices.add(device)
            writes = None if tensor.is_inference() else tensor._version
            if not is_readable(plain):
                marks.append((id(tensor), writes))
                continue
            # The reference tells a new storage from a freed one at the same address.
            storage = weakref.ref(plain.untyped_storage())
            marks.append((storage, plain.data_ptr(), writes, plain.dtype, plain.stride()))
            samples[device, plain.dtype].append(sample(plain))
            if wrappers or (earlier and path in earlier.checksums):
                checksums.setdefault(path, []).append(checksum(plain))
    sampled = [as_bytes(torch.cat(each)).cpu().numpy().tobytes() for each in samples.values()]
    config = _config_text(model)
    return WeightsStamp(config, classes, marks, sampled, frozenset(devices), merged, checksums)


def digest_model(model: Any) -> str:
    """The same in every process that loaded the same model, from whatever path."""
    classes = {}
    tensors: dict[str, torch.Tensor] = {}
    try:
        for path, module, _ in base_modules(model):
            classes[path] = type(module).__qualname__
            own = dict(_own_tensors(module)) | _saved_tensors(module)
            tensors |= {f"{path}.{name}": tensor for name, tensor in own.items()}
        digests = digest_tensors(tensors)
    except Exception as error:
        raise ModelError(
            f"cannot read the model's weights ({one_line(error)}); "
            "pass weights= with a version that changes whenever they do"
        ) from error
    text = json.dumps([_config_text(model), classes, digests], sort_keys=True)
    return f"loaded:{hashlib.sha256(text.encode()).hexdigest()}"


def _config_text(model: Any) -> str:
    return json.dumps(_fields(model.config, model.config.to_dict()), sort_keys=True, default=str)


def _fields(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    fields = {k: v for k, v in values.items() if k not in _INERT_CONFIG_FIELDS}
    fields["attn_implementation"] = getattr(config, "_attn_implementation", None)
    for name in getattr(config, "sub_configs", ()):
        if isinstance(fields.get(name), dict):
            fields[name] = _fields(getattr(config, name), fields[name])
    return fields


def _saved_tensors(module: Any) -> dict[str, torch.Tensor]:
    """Quantised layers keep their scales outside their parameters, but do save them."""
    saved: dict[str, Any] = {}
    if module._modules:  # `state_dict` would take in the adapters below it
        module._save_to_state_dict(saved, "", False)
    else:
        saved = module.state_dict()
    return {name: value for name, value in saved.items() if isinstance(value, torch.Tensor)}


def _own_tensors(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    # RoPE that varies with the length rewrites its frequencies from `original_inv_freq` as it runs.
    rope_varies = module.__dict__.get("rope_type") in ("dynamic", "longrope")
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and not (rope_varies and name in ("inv_freq", "long_inv_freq")):
            yield name, tensor
