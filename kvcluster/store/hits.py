"""The hit rule: how much of a chain an engine can use."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def leading(items: Iterable[Item | None]) -> list[Item]:
    """The items before the first None. A full-attention block is no use after a gap."""
    found = []
    for item in items:
        if item is None:
            break
        found.append(item)
    return found
