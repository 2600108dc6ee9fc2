"""Finds a deployment by its shards on this machine, with neither Ray nor an address."""

import re
from contextlib import closing, suppress
from pathlib import Path

from kvcluster.config.schema import DEFAULT_NAME, REDIS_URL_VARIABLE, Timeouts
from kvcluster.errors import DeploymentError, KVClusterError
from kvcluster.protocol.engine import EngineApi
from kvcluster.rpc.calls import Channel

_SHARD_SOCKET = re.compile(r"@(kvcluster/([^/\s]+)/node[^/\s]+)$", re.MULTILINE)


def nearby_shards() -> dict[str, str]:
    """The deployment of each shard's socket."""
    return dict(_SHARD_SOCKET.findall(Path("/proc/net/unix").read_text(errors="replace")))


def nearby_deployment(name: str | None) -> tuple[str, str]:
    """The name and the index address of the named deployment, or else of the only one."""
    found: dict[str, str | None] = {}
    for socket, deployment in nearby_shards().items():
        if name in (None, deployment) and deployment not in found:
            with closing(Channel(socket)) as channel, suppress(KVClusterError):
                found[deployment] = channel.bind(EngineApi, Timeouts().call_s).index_url()
    if not found:
        named = f" named {name}" if name else ""
        raise DeploymentError(f"no deployment{named} has a shard on this machine")
    if len(found) > 1 and DEFAULT_NAME not in found:
        raise DeploymentError(f"{', '.join(sorted(found))} have shards here; name a deployment")
    name = DEFAULT_NAME if DEFAULT_NAME in found else next(iter(found))
    if (url := found[name]) is None:
        raise DeploymentError(f"{name}'s Redis has a password; set {REDIS_URL_VARIABLE}")
    return name, url
