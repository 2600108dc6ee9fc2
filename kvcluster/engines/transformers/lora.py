"""Names the PEFT adapters in effect by what they compute, never by their names or paths.

It reads the layers and not the adapters' configs, since those are what the forward pass reads.
"""

import hashlib
import json
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kvcluster.engines.transformers.base_model import base_modules, is_peft
from kvcluster.engines.transformers.tensors import checksum, digest_tensors, is_readable
from kvcluster.errors import RequestHashError

# Lists of what is understood, so that whatever PEFT adds next is refused until it is read.
_MODELS = frozenset(
    {
        "peft.peft_model.PeftModel",
        "peft.peft_model.PeftModelForCausalLM",
        "peft.tuners.lora.model.LoraModel",
    }
)
_LORA_LAYERS = frozenset(
    f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "Conv2d")
)
_VARIANTS = frozenset({"peft.tuners.lora.variants.DoraLinearVariant"})
_SAVED_MODULE = "peft.utils.other.ModulesToSaveWrapper"
_REMEMBERED_DIGESTS = 32

_Part = tuple[list[object], dict[str, Any]]
"""What one adapter does to one layer: its settings, and its modules or parameters by role."""


@dataclass(frozen=True)
class _Adapters:
    settings: list[object] = field(default_factory=list)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


class LoraDigests:
    """Digests a model's active adapters again only when they change. Safe from many threads."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._known: deque[tuple[object, str]] = deque(maxlen=_REMEMBERED_DIGESTS)

    def current(self) -> str | None:
        """None when only the base weights act. Raises `RequestHashError`."""
        adapters = _read_adapters(self._model)
        if not adapters.settings:
            return None
        stamp = (adapters.settings, [_mark(each) for each in adapters.tensors.values()])
        with self._lock:
            for known, digest in self._known:
                if known == stamp:
                    return digest
            text = json.dumps([adapters.settings, digest_tensors(adapters.tensors)])
            digest = f"peft:{hashlib.sha256(text.encode()).hexdigest()}"
            self._known.appendleft((stamp, digest))
            return digest


def _mark(tensor: torch.Tensor) -> tuple[object, ...]:
    if not is_readable(tensor):
        raise _refusal(f"an adapter's {type(tensor).__name__}")
    # A hot swap writes through `.data`, which torch does not count; hence the checksum.
    writes = None if tensor.is_inference() else tensor._version
    storage = weakref.ref(tensor.untyped_storage())
    return storage, writes, tensor.dtype, tensor.shape, checksum(tensor)


def _read_adapters(model: Any) -> _Adapters:
    found = _Adapters()
    for path, module, wrappers in base_modules(model):
        if is_peft(module):
            raise _refusal(type(module).__name__)
        for depth, wrapper in enumerate(wrappers):
            for settings, members in _active_parts(wrapper):
                number = len(found.settings)
                found.settings.append([path, depth, _class_name(wrapper), settings])
                for role, member in members.items():
                    found.tensors.update(_tensors_of(member, f"{number}.{role}"))
    return found


def _active_parts(wrapper: Any) -> Iterator[_Part]:
    kind = _class_name(wrapper)
    if kind in _LORA_LAYERS:
        yield from _lora_parts(wrapper)
    elif kind == _SAVED_MODULE:
        yield from _saved_parts(wrapper)
    elif kind not in _MODELS:
        raise _refusal(type(wrapper).__name__)
    elif any(config.is_prompt_learning for config in wrapper.peft_config.values()):
        raise _refusal("prompt learning")


def _lora_parts(layer: Any) -> Iterator[_Part]:
    if layer.merged and layer.disable_adapters:
        raise _refusal("a disabled adapter that the next forward pass will unmerge")
    if layer.merged or layer.disable_adapters:  # a merged adapter is part of the base weights
        return
    by_role = {role: getattr(layer, role) for role in layer.adapter_layer_names}
    for name in layer.active_adapters:
        members = {role: each[name] for role, each in by_role.items() if name in each}
        if not members:
            continue
        variant = _class_name(layer.lora_variant[name]) if name in layer.lora_variant else None
        if variant and variant not in _VARIANTS:
            raise _refusal(variant)
        scaling = layer.scaling[name]
        if isinstance(scaling, torch.Tensor):  # once prepared for hot swapping
            members["scaling"], scaling = scaling, None
        else:
            scaling = float(scaling)
        yield [scaling, variant, layer.cast_input_dtype_enabled], members


def _saved_parts(wrapper: Any) -> Iterator[_Part]:
    names = wrapper.active_adapters
    known = wrapper._adapters  # noqa: SLF001
    if wrapper.disable_adapters or not names or not known.issuperset(names):
        return
    module = wrapper.modules_to_save[names[0]]
    if any(is_peft(each) for each in module.modules()):
        raise _refusal("an adapter inside modules_to_save")
    yield [type(each).__qualname__ for each in module.modules()], {"module": module}


def _tensors_of(member: Any, prefix: str) -> list[tuple[str, torch.Tensor]]:
    if isinstance(member, torch.Tensor):
        return [(prefix, member)]
    return [*member.named_parameters(prefix), *member.named_buffers(prefix)]


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _refusal(what: str) -> RequestHashError:
    return RequestHashError(f"{what} cannot be keyed", "peft")
