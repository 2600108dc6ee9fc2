"""Checked access to the fields of one config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvcluster.errors import ModelError

MAX_LAYERS = 4096
"""Far above any model. It keeps a mistyped count from filling memory."""


@dataclass(frozen=True)
class Fields:
    """Every reader raises `ModelError`, naming the field, on a value of the wrong type."""

    values: Mapping[str, Any]

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def count(self, name: str, minimum: int = 1) -> int:
        value = self.get(name)
        if not is_integer(value) or value < minimum:
            raise ModelError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        return int(value)

    def optional_count(self, name: str, minimum: int = 1) -> int | None:
        return None if self.get(name) is None else self.count(name, minimum)

    def items(self, name: str) -> list[Any] | None:
        value = self.get(name)
        if value is not None and not isinstance(value, list | tuple):
            raise ModelError(f"{name} must be a list, not {value!r}")
        return None if value is None else list(value)

    def section(self, name: str) -> "Fields":
        """Empty if the field is absent or null."""
        value = self.get(name)
        if value is not None and not isinstance(value, Mapping):
            raise ModelError(f"{name} must be an object, not {value!r}")
        return Fields(value or {})

    def replacing(self, changes: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **changes})

    def layer_range(self) -> range:
        num_layers = self.count("num_hidden_layers")
        if num_layers > MAX_LAYERS:
            raise ModelError(f"num_hidden_layers is {num_layers}; the limit is {MAX_LAYERS}")
        return range(num_layers)


def is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
