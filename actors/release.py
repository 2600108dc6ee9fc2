"""What an actor was started with. A detached one keeps it until it is replaced."""

from dataclasses import dataclass, field
from importlib import metadata

from kvcluster.config.schema import Config
from kvcluster.protocol.records import Placement


def installed_version() -> str:
    try:
        return metadata.version("kvcluster")
    except metadata.PackageNotFoundError:
        return "unknown"


_LOADED_VERSION = installed_version()  # an upgrade changes the files, but not this process


@dataclass(frozen=True)
class Release:
    config: Config
    control: str
    on_gpus: bool
    placement: Placement | None = None
    """A shard's."""
    version: str = field(default_factory=lambda: _LOADED_VERSION)
