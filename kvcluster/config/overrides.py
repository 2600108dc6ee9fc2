"""Environment variables that replace a config file's keys, such as KVCLUSTER__POOL__SIZE."""

import json
from collections.abc import Mapping
from typing import Any

from kvcluster.errors import ConfigError

# With one underscore it would also match what Kubernetes sets for a service named kvcluster.
PREFIX = "KVCLUSTER__"
_AS_JSON = (("stage_layers",), ("placement", "node_labels"))

KeyPath = tuple[str, ...]


def variable_of(path: KeyPath) -> str:
    return PREFIX + "__".join(path).upper()


def read_overrides(environment: Mapping[str, str]) -> dict[KeyPath, Any]:
    """An empty variable gives None, which stands for the key's default."""
    overrides: dict[KeyPath, Any] = {}
    for variable, text in sorted(environment.items()):
        if variable.startswith(PREFIX):
            path = tuple(variable.removeprefix(PREFIX).lower().split("__"))
            try:
                overrides[path] = json.loads(text) if text and path in _AS_JSON else text or None
            except ValueError:
                raise ConfigError(
                    f'{variable} must be JSON, as in [2, 2] or {{"a": "b"}}'
                ) from None
    return overrides


def with_override(settings: Mapping[str, Any], path: KeyPath, value: Any) -> dict[str, Any]:
    key, rest = path[0], path[1:]
    if rest:
        section = settings.get(key)
        if not isinstance(section, Mapping | None):
            return dict(settings)  # the file's own mistake is the one to report
        value = with_override(section or {}, rest, value)
    kept = {name: each for name, each in settings.items() if name != key}
    return kept if value is None else kept | {key: value}
