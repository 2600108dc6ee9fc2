"""kvcluster as a vLLM KV connector. docs/vllm.md gives the flag. `__all__` is what is public."""

from importlib import import_module
from typing import Any

__all__ = ["KVClusterConnector", "RequestBuilder"]

_HOMES = {"KVClusterConnector": "connector", "RequestBuilder": "bodies"}


def __getattr__(name: str) -> Any:
    """Lazy, so that the parts that need no vLLM can be imported without it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "KVClusterConnector":
        import_module(f"{__name__}.refusals").refuse_early()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
