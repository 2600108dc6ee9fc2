"""After a failed layer-wise load, takes what was built on it out of vLLM's own prefix cache."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any


class TaintedBlocks:
    """vLLM recomputes them in place, but leaves them cached meanwhile. If their request is
    aborted first, another would hit them, and then save them to the cluster."""

    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool
        self._tables: Mapping[str, Sequence[int]] = {}

    def note_step(self, tables: Mapping[str, Sequence[int]]) -> None:
        """The blocks of each request in a step that loads."""
        self._tables = tables

    def evict(self, failed: Collection[int]) -> list[str]:
        """Says which requests had read them."""
        requests = []
        for request_id, table in self._tables.items():
            first = next((n for n, block in enumerate(table) if block in failed), None)
            if first is not None:
                self._pool.evict_blocks(set(table[first:]))
                requests.append(request_id)
        return requests
