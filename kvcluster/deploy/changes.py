"""How a config differs from what is running, and whether shards of both can serve together."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kvcluster.config.schema import Config
from kvcluster.errors import DeploymentError
from kvcluster.protocol.records import Geometry
from kvcluster_actors.release import Release, installed_version

# Old and new shards would not find each other, or would give engines different block sizes.
_NEED_A_STOP = ("redis_url", "block_size")


def changes(config: Config, running: Iterable[Release]) -> list[str]:
    """The keys in which any of these actors differs, and any other kvcluster version."""
    found: dict[str, None] = {}
    version = installed_version()
    for release in running:
        found |= dict.fromkeys(_differences(config.model_dump(), release.config.model_dump()))
        if release.version != version:
            found[f"kvcluster version ({release.version}, not {version})"] = None
    return list(found)


def model_changes(geometry: Geometry | None, running: Geometry | None) -> list[str]:
    """A model's name may stay while what it resolves to changes."""
    return ["model (its config or weights)"] if geometry and geometry != running else []


def require_rollable(name: str, changed: list[str]) -> None:
    if obstacles := [key for key in changed if key in _NEED_A_STOP]:
        raise unrollable(name, obstacles)


def unrollable(name: str, obstacles: list[str]) -> DeploymentError:
    return DeploymentError(
        f"{name!r} is already deployed with another {', '.join(obstacles)}, which cannot be "
        f"rolled out; run `kvcluster down {name}` first, which empties its memory tiers"
    )


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(ours.keys() | theirs.keys()):
        if isinstance(ours.get(key), dict) and isinstance(theirs.get(key), dict):
            yield from (f"{key}.{inner}" for inner in _differences(ours[key], theirs[key]))
        elif ours.get(key) != theirs.get(key):
            yield key
