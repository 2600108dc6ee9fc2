"""Keeps Python's cyclic garbage collector from stopping a shard for long.

A collection stops every thread while it looks at each object, and a shard has one for each page.
Frozen objects are not looked at, and are still freed when nothing refers to them.
"""

import gc

from kvcluster.background import Loop
from kvcluster.shard.contents import Contents
from kvcluster.store.records import Event, Stored

MAX_UNFROZEN = 20_000
_PERIOD_S = 5.0


class Collector:
    """It acts on the whole process, so only a shard that has its own starts one."""

    def __init__(self, contents: Contents) -> None:
        self._num_stored = 0
        self._loop = Loop("collect", collect, _PERIOD_S)
        gc.collect()
        gc.freeze()
        gc.set_threshold(MAX_UNFROZEN)  # or a large request's pages are looked at many times over
        with contents:
            contents.listeners.append(self._hear)
        self._loop.start()

    def close(self) -> None:
        self._loop.close()

    def _hear(self, events: list[Event]) -> None:
        """Python counts new objects less freed ones, so a full shard's turnover would start no
        collection until all of its pages were new."""
        self._num_stored += sum(len(each.keys) for each in events if isinstance(each, Stored))
        if self._num_stored >= MAX_UNFROZEN:
            self._num_stored = 0
            self._loop.wake()


def collect() -> None:
    """Frees the garbage, and freezes what is left only if that is much. A frozen object that later
    becomes part of a dead cycle is never freed."""
    gc.collect()
    if len(gc.get_objects()) > MAX_UNFROZEN:
        gc.freeze()
