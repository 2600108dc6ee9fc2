"""The caches beside vLLM's prefix cache, which a plain reset leaves with the old weights' work."""

from collections.abc import Iterable
from enum import Enum

from kvcluster.engines.vllm.log import logger


class SideCache(Enum):
    """Each value is what the engine cannot save meanwhile, and the calls that end that."""

    CONNECTORS = "nothing until reset_prefix_cache(reset_connector=True)"
    ENCODER = "no request with media until reset_encoder_cache and reset_prefix_cache"


class StaleCaches:
    def __init__(self, present: Iterable[SideCache]) -> None:
        self.stale: frozenset[SideCache] = frozenset()
        self._present = frozenset(present)
        self._empty: set[SideCache] = set()

    def note_reset(self, cache: SideCache) -> None:
        self._empty.add(cache)

    def note_use(self) -> None:
        """The engine computes, and so fills them again."""
        self._empty.clear()

    def review(self, *, has_new_weights: bool, follows_reset: bool) -> None:
        """A cache counts as emptied only together with the prefix cache, which it has fed."""
        stale = self._present if has_new_weights else self.stale
        self.stale = stale - self._empty if follows_reset else stale
        self._empty.clear()
        for cache in self.stale:
            logger.warning(
                "kvcluster: a cache may hold the old weights' work, so this engine saves %s",
                cache.value,
            )

    def allows_saving(self, *, has_media: bool) -> bool:
        return not (self.stale if has_media else self.stale - {SideCache.ENCODER})
