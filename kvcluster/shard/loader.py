"""Finds a chain's longest hit, and brings this rank's pages of it into this shard."""

import contextlib
import time
from collections import Counter
from typing import cast

from kvcluster.config.schema import Timeouts
from kvcluster.errors import KVClusterError
from kvcluster.index.directory import Directory
from kvcluster.shard.api import Chain, Held
from kvcluster.shard.contents import Contents
from kvcluster.shard.puller import Pull, Puller
from kvcluster.shard.reader import Reader
from kvcluster.shard.survey import Cell, Survey
from kvcluster.store.hits import needed
from kvcluster.store.records import LeaseId


class Loader:
    def __init__(
        self,
        incarnation: bytes,
        contents: Contents,
        directory: Directory,
        puller: Puller,
        timeouts: Timeouts,
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._directory = directory
        self._puller = puller
        self._timeouts = timeouts

    def hold(self, lease_id: LeaseId, reader: Reader, chain: Chain) -> Held:
        """The index only suggests a hit. Each owner then confirms or sends its pages, and the
        hit rule runs again on every answer, until this rank's pages are all leased here."""
        deadline = time.monotonic() + self._timeouts.pull_s
        survey = Survey(reader, chain.block_hashes, self._incarnation)
        failure = self._explore(survey)
        hoped, shared_blocks = survey.hit(), survey.shared_blocks()
        pulled: Counter[str] = Counter()
        with contextlib.ExitStack() as landed:  # what is pulled stays until the hit is leased
            while True:
                boundary, cells, offsets = self._lease(lease_id, survey)
                # The other ranks' pages first: there is no point in pulling past their end.
                theirs = survey.unsettled(survey.cells(boundary, own=False))
                if not (claims := theirs or survey.unsettled(cells)):
                    break
                owner, wanted = self._puller.choose(survey.shards, claims)
                if theirs:
                    outcome = self._puller.confirm(owner, survey.keys(wanted), deadline)
                    survey.confirm(
                        cell for cell, has in zip(wanted, outcome.has, strict=False) if has
                    )
                else:
                    outcome = self._puller.pull(
                        owner, _pull_of(survey, cells, wanted, chain), deadline, landed
                    )
                pulled.update(outcome.pulled_bytes)
                failure = outcome.failure or failure
                if not outcome.may_retry:
                    survey.strike(owner.incarnation, None if outcome.failure else wanted)
                if outcome.failure == "pool_full" or time.monotonic() > deadline:
                    survey.stop_asking(own_only=outcome.failure == "pool_full")
        by_cell = dict(zip(cells, offsets, strict=True))
        return Held(
            num_blocks=boundary,
            offsets=[
                [cast(int, by_cell[block, row]) for block in needed(tail, boundary)]
                for row, tail in enumerate(reader.tails[: reader.num_own])
            ],
            shared_blocks=shared_blocks,
            pulled_bytes=dict(pulled),
            failure=failure if boundary < hoped or failure == "index" else None,
        )

    def _explore(self, survey: Survey) -> str | None:
        with self._contents as store:
            survey.look_here(store)
        try:
            survey.ask_index(self._directory)
        except KVClusterError:
            survey.presume_siblings(self._directory.last_known())
            return "index"
        return None

    def _lease(self, lease_id: LeaseId, survey: Survey) -> tuple[int, list[Cell], list[int | None]]:
        """The hit as it now looks, this rank's cells of it, and the offsets of those here."""
        with self._contents as store:
            survey.look_here(store)
            boundary = survey.hit()
            cells = survey.cells(boundary, own=True)
            return boundary, cells, store.pin(lease_id, survey.keys(cells), self._timeouts.lease_s)


def _pull_of(survey: Survey, cells: list[Cell], wanted: list[Cell], chain: Chain) -> Pull:
    positions = {cell: position for position, cell in enumerate(cells)}
    borrowed = (cell for cell in wanted if not survey.reader.keeps(cell[1], cell[0]))
    return Pull(
        chain=chain,
        keys=survey.keys(cells[: positions[wanted[-1]] + 1]),
        wanted=[positions[cell] for cell in wanted],
        transient=set(survey.keys(borrowed)),
    )
