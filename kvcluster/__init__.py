"""The GPU and host memory of a Ray cluster as one prefix cache for LLM engines.

The names in `__all__` and those in `kvcluster.engines` are public; all else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcluster.client.cluster import Cluster
    from kvcluster.client.commands import Drained
    from kvcluster.client.hit import Hit
    from kvcluster.client.lookup import Lookup
    from kvcluster.client.routing import Route
    from kvcluster.client.worker import Worker
    from kvcluster.config.schema import Config
    from kvcluster.copy.paged import PagedKV
    from kvcluster.deploy.entry import connect, deploy, down, local
    from kvcluster.errors import KVClusterError
    from kvcluster.keys.lora import digest_adapter
    from kvcluster.keys.parallel import Rank
    from kvcluster.keys.request import Embeddings, Media, Request
    from kvcluster.model.groups import LayerGroup, StateTensor
    from kvcluster.model.spec import ModelSpec
else:
    # The first import of a subpackage binds its name here, which would hide the function
    # `deploy`. Get that import over with, and unbind it.
    import_module("kvcluster.deploy")
    del globals()["deploy"]

__all__ = [
    "Cluster",
    "Config",
    "Drained",
    "Embeddings",
    "Hit",
    "KVClusterError",
    "LayerGroup",
    "Lookup",
    "Media",
    "ModelSpec",
    "PagedKV",
    "Rank",
    "Request",
    "Route",
    "StateTensor",
    "Worker",
    "connect",
    "deploy",
    "digest_adapter",
    "down",
    "local",
]

# Loaded on first use, so that a scheduler or `kvcluster --help` never pays for Ray or torch.
_HOMES = {
    "Cluster": "client.cluster",
    "Config": "config.schema",
    "Drained": "client.commands",
    "Embeddings": "keys.request",
    "Hit": "client.hit",
    "KVClusterError": "errors",
    "LayerGroup": "model.groups",
    "Lookup": "client.lookup",
    "Media": "keys.request",
    "ModelSpec": "model.spec",
    "PagedKV": "copy.paged",
    "Rank": "keys.parallel",
    "Request": "keys.request",
    "Route": "client.routing",
    "StateTensor": "model.groups",
    "Worker": "client.worker",
    "connect": "deploy.entry",
    "deploy": "deploy.entry",
    "digest_adapter": "keys.lora",
    "down": "deploy.entry",
    "local": "deploy.entry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvcluster' has no attribute {name!r}")
    return getattr(import_module(f"kvcluster.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
