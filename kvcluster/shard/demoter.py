"""The thread that copies cold pages down to the host tier."""

import logging
import threading
from collections.abc import Callable

from kvcluster.errors import one_line
from kvcluster.metrics.counters import Counters
from kvcluster.shard.contents import Contents
from kvcluster.shard.tiers import TierMemory

logger = logging.getLogger(__name__)

_BATCHES_PER_NUDGE = 16


class Demoter:
    def __init__(
        self,
        contents: Contents,
        memory: TierMemory,
        publish: Callable[[], None],
        counters: Counters,
    ) -> None:
        self._contents = contents
        self._memory = memory
        self._publish = publish
        self._counters = counters
        self._closed = False
        threading.Thread(target=self._run, name="kvcluster-demote", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._contents.nudge.set()

    def _run(self) -> None:
        nudge = self._contents.nudge
        while not self._closed:
            nudge.wait()
            nudge.clear()
            try:
                for _ in range(_BATCHES_PER_NUDGE):
                    if self._closed or not self._copy_batch():
                        break
            except Exception as error:  # this thread must outlive any one failure
                self._counters.add("failed_demotions")
                logger.warning("a copy to the host tier failed: %s", one_line(error))

    def _copy_batch(self) -> bool:
        """True if there is more to copy."""
        contents = self._contents
        if (demotion := contents.begin_demotion()) is None:
            return False
        source = contents.extents(demotion.keys, demotion.source)
        copied = False
        try:
            self._memory.demote(source, contents.extents(demotion.keys, demotion.destination))
            copied = True
        finally:
            landed = contents.end_demotion(copied)
        if landed:
            self._counters.add("demoted_bytes", sum(page.size for page in source))
            self._publish()
        return demotion.is_partial
