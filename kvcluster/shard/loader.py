"""Finds a chain's longest hit, and brings this rank's pages of it into this shard."""

import contextlib
import math
import time
from collections import Counter
from itertools import compress
from typing import cast

import numpy as np

from kvcluster.config.schema import Timeouts
from kvcluster.errors import KVClusterError
from kvcluster.index.directory import Directory
from kvcluster.protocol.engine import Chain, Held
from kvcluster.shard.contents import Contents
from kvcluster.shard.promoter import Promoted, Promoter
from kvcluster.shard.pull_policy import Weigher
from kvcluster.shard.puller import Pull, Puller
from kvcluster.shard.reader import Reader
from kvcluster.shard.survey import Cells, Survey
from kvcluster.store.records import LeaseId


class Loader:
    def __init__(
        self,
        incarnation: bytes,
        contents: Contents,
        directory: Directory,
        puller: Puller,
        promoter: Promoter | None,
        weigher: Weigher,
        timeouts: Timeouts,
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._directory = directory
        self._puller = puller
        self._promoter = promoter
        self._weigher = weigher
        self._timeouts = timeouts

    def hold(self, lease_id: LeaseId, reader: Reader, chain: Chain) -> Held:
        """The index only suggests a hit. Each owner then confirms or sends its pages, and the
        hit rule runs again on every answer, until this rank's pages are all leased here."""
        deadline = time.monotonic() + self._timeouts.pull_s
        survey = Survey(reader, chain.block_hashes, self._incarnation)
        failure = self._explore(survey)
        shared_blocks = survey.shared_blocks()
        declined = self._weigher.weigh(survey, is_agreed=chain.is_agreed, with_ranks=True)
        hoped = survey.hit()
        pulled: Counter[str] = Counter()
        # What is pulled stays until the hit is leased, and what is promoted until the next turn.
        with contextlib.ExitStack() as landed, contextlib.ExitStack() as raised:
            promoter = self._promoter
            below = landed.enter_context(promoter.lease()) if promoter else None
            while True:
                boundary, cells, offsets = self._lease(lease_id, below, survey)
                raised.close()
                # The other ranks' pages first: there is no point in pulling past their end.
                theirs = survey.unsettled(survey.cells(boundary, own=False))
                # In chain order, wherever they are, since a small pool may take only the head.
                if promoter and not theirs and len(wanted := _below(survey, cells, offsets)):
                    promoted = raised.enter_context(
                        promoter.promote(survey.keys(wanted), chain, deadline)
                    )
                    pulled += Counter(host=promoted.num_bytes)
                    failure = promoted.failure or failure
                    _narrow(survey, wanted, promoted, deadline)
                    continue
                if not (claims := theirs or survey.unsettled(cells)):
                    break
                owner, wanted = self._puller.choose(survey.shards, claims)
                if theirs:
                    outcome = self._puller.confirm(owner, survey.keys(wanted), deadline)
                    survey.confirm(wanted, outcome.has)
                else:
                    pull = _pull_of(survey, cells, wanted, chain, self._contents.is_draining)
                    outcome = self._puller.pull(owner, pull, deadline, landed)
                pulled.update(outcome.pulled_bytes)
                failure = outcome.failure or failure
                if not outcome.may_retry:
                    survey.strike(owner.incarnation, None if outcome.failure else wanted)
                if outcome.failure == "pool_full" or time.monotonic() > deadline:
                    survey.stop_asking(own_only=outcome.failure == "pool_full")
        _, rows = survey.blocks_and_rows(cells)
        return Held(
            num_blocks=boundary,
            offsets=[
                cast(list[int], list(compress(offsets, (rows == row).tolist())))
                for row in range(reader.num_own)
            ],
            shared_blocks=shared_blocks,
            declined_blocks=declined,
            pulled_bytes=dict(pulled),
            failure=failure if boundary < hoped or failure == "index" else None,
        )

    def confirm(self, reader: Reader, block_hashes: list[bytes]) -> int:
        deadline = time.monotonic() + self._timeouts.call_s / 2
        survey = Survey(reader, block_hashes, self._incarnation)
        self._explore(survey)
        self._weigher.weigh(survey, is_agreed=False, with_ranks=False)
        while True:
            boundary = survey.hit()
            if not (claims := survey.unsettled(survey.cells(boundary))):
                return boundary
            owner, wanted = self._puller.choose(survey.shards, claims)
            outcome = self._puller.confirm(owner, survey.keys(wanted), deadline)
            survey.confirm(wanted, outcome.has)
            survey.strike(owner.incarnation, None if outcome.failure else wanted)
            if time.monotonic() > deadline:
                survey.stop_asking(own_only=False)

    def _explore(self, survey: Survey) -> str | None:
        with self._contents:
            survey.look_here(self._contents.stores)
        try:
            survey.ask_index(self._directory)
        except KVClusterError:
            survey.presume_siblings(self._directory.last_known())
            return "index"
        return None

    def _lease(
        self, lease_id: LeaseId, below: LeaseId | None, survey: Survey
    ) -> tuple[int, Cells, list[int | None]]:
        """The hit as it now looks, this rank's cells of it, and their offsets in the pool."""
        with self._contents as store:
            survey.look_here(self._contents.stores)
            boundary = survey.hit()
            cells = survey.cells(boundary, own=True)
            keys = survey.keys(cells)
            if below is not None:  # or making room for the head could push the tail out
                self._contents.stores[1].pin(below, keys, math.inf)
            return boundary, cells, store.pin(lease_id, keys, self._timeouts.lease_s)


def _below(survey: Survey, cells: Cells, offsets: list[int | None]) -> Cells:
    """Of the cells that the pool lacks, the first ones if the host tier has them."""
    return survey.first_here(cells[[offset is None for offset in offsets]])


def _narrow(survey: Survey, wanted: Cells, promoted: Promoted, deadline: float) -> None:
    if promoted.failure == "pool_full":  # a shorter hit may need other states and window tails
        survey.end_at(int(wanted[promoted.num_pages]))
    if promoted.failure not in (None, "pool_full") or time.monotonic() > deadline:
        survey.stop_promoting()


def _pull_of(survey: Survey, cells: Cells, wanted: Cells, chain: Chain, keeps_none: bool) -> Pull:
    positions = np.searchsorted(cells, wanted).tolist()
    borrowed = (
        wanted if keeps_none else wanted[~survey.reader.keeps(*survey.blocks_and_rows(wanted))]
    )
    return Pull(
        chain=chain,
        keys=survey.keys(cells[: positions[-1] + 1]),
        wanted=positions,
        transient=set(survey.keys(borrowed)),
    )
