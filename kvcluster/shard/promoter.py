"""Brings a load's pages up from the host tier."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvcluster.errors import one_line
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.engine import Chain
from kvcluster.shard.contents import Contents
from kvcluster.shard.flights import Flights
from kvcluster.shard.tiers import TierMemory
from kvcluster.store.records import LeaseId
from kvcluster.store.store import Store

logger = logging.getLogger(__name__)

_OWNER = b"promotion"


@dataclass(frozen=True, kw_only=True)
class Promoted:
    num_pages: int = 0
    """How many of the first pages asked for came up."""
    num_bytes: int = 0
    failure: str | None = None


class Promoter:
    def __init__(self, contents: Contents, memory: TierMemory, counters: Counters) -> None:
        self._contents = contents
        self._memory = memory
        self._counters = counters
        self._numbers = itertools.count()
        self._flights = Flights()

    @contextmanager
    def lease(self) -> Iterator[LeaseId]:
        """A lease's name, for either tier. It is released in both when the block ends."""
        lease_id = LeaseId(_OWNER, next(self._numbers))
        try:
            yield lease_id
        finally:
            with self._contents:
                for store in self._contents.stores:
                    store.release(lease_id)

    @contextmanager
    def promote(self, keys: list[bytes], chain: Chain, deadline: float) -> Iterator[Promoted]:
        """What comes up stays leased for the block. Loads of one prefix share one copy."""
        with self.lease() as lease_id:
            with self._flights.lead(keys, deadline) as leads:
                promoted = self._copy(lease_id, keys, chain) if leads else Promoted()
            yield promoted

    def _copy(self, lease_id: LeaseId, keys: list[bytes], chain: Chain) -> Promoted:
        contents = self._contents
        with contents as pool:
            host: Store = contents.stores[1]
            found = host.pin(lease_id, keys, math.inf)
            offsets = [offset for offset in found if offset is not None]
            if len(offsets) < len(keys) or keys[0] in pool:  # the load's survey is out of date
                return Promoted()
        reserved = contents.reserve(lease_id, keys, chain, even_if_present=True)
        if not reserved:
            return Promoted(failure="invalidated" if reserved is None else "pool_full")
        fitting = keys[: len(reserved)]
        source = contents.extents(fitting, offsets[: len(fitting)])
        started = time.monotonic()
        try:
            self._memory.promote(source, contents.extents(fitting, reserved.values()))
        except Exception as error:
            self._counters.add("failed_promotions")
            logger.warning("a copy from the host tier failed: %s", one_line(error))
            return Promoted(failure="host")
        self._counters.time("host", time.monotonic() - started)
        with contents as pool:
            if not host.release(lease_id):
                return Promoted(failure="invalidated")
            pool.fill(lease_id)
        num_bytes = sum(page.size for page in source)
        self._counters.add("promoted_bytes", num_bytes)
        return Promoted(
            num_pages=len(fitting),
            num_bytes=num_bytes,
            failure="pool_full" if len(fitting) < len(keys) else None,
        )
