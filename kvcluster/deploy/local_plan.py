"""What a local cluster's starter process is asked for, and what it answers."""

from dataclasses import dataclass
from typing import Any

from kvcluster.deploy.local_networks import Network
from kvcluster.protocol.records import Geometry


@dataclass(frozen=True, kw_only=True)
class Plan:
    scratch: str
    nodes: int
    dashboard: bool
    redis_server: str | None
    """The program to run, or None for the in-memory index."""
    config: dict[str, Any] | None
    """None starts Ray and the index, and deploys nothing."""
    geometry: Geometry | None
    networks: list[Network]
    """One for each node, or none for loopback."""


@dataclass(frozen=True, kw_only=True)
class Started:
    ray_address: str
    dashboard_url: str | None
    redis_url: str
    control: str
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class StartResult:
    started: Started | None = None
    error_class: str = "DeploymentError"
    error: str = ""
