"""Sees a model as it would be without PEFT, which wraps the whole of it and each adapted layer."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

# Where a PEFT module keeps what it wraps.
_INNER = ("base_layer", "token_adapter", "original_module", "base_model", "model")


class BaseModule(NamedTuple):
    path: str
    """As in the model without PEFT."""
    module: Any
    wrappers: tuple[Any, ...]
    """The PEFT modules around it, outermost first."""


def base_modules(model: Any) -> Iterator[BaseModule]:
    """Like `named_modules`, without the adapters."""
    seen, stack = set(), [("", model)]
    while stack:
        path, outer = stack.pop()
        if outer is None or id(outer) in seen:
            continue
        seen.add(id(outer))
        module, wrappers = unwrap(outer)
        yield BaseModule(path, module, wrappers)
        stack += [(f"{path}.{name}", child) for name, child in reversed(module._modules.items())]


def unwrap(module: Any) -> tuple[Any, tuple[Any, ...]]:
    """The module inside any PEFT wrappers, and those wrappers."""
    wrappers: tuple[Any, ...] = ()
    while is_peft(module):
        inner = [each for each in map(module._modules.get, _INNER) if each is not None]
        if not inner:
            break
        module, wrappers = inner[0], (*wrappers, module)
    return module, wrappers


def is_peft(module: object) -> bool:
    kind: type = type(module)
    return _derives_from_peft(kind)


@functools.lru_cache(maxsize=1024)
def _derives_from_peft(kind: type) -> bool:
    return any(each.__module__.startswith("peft.") for each in kind.__mro__)
