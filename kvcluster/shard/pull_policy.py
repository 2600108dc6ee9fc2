"""Pull or recompute: the choice for one load."""

import contextlib
import threading
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

from kvcluster.config.schema import Config
from kvcluster.errors import KVClusterError
from kvcluster.index.directory import Directory, Members
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.records import RankRecord
from kvcluster.routing.speeds import Speeds, should_pull
from kvcluster.shard.contents import Contents
from kvcluster.shard.link_speeds import MIN_TIMED_BYTES, Gauges, pull_seconds
from kvcluster.shard.puller import PeerFinder, Puller
from kvcluster.shard.survey import Cells, Survey

_PROBE_BYTES = 32 << 20


@dataclass
class _Verdict:
    pulls: bool
    num_unheard: int
    expires_at: float


class Verdicts:
    """Rank 0's shard keeps a worker's first choice for a prompt, and every rank follows it.

    The ranks take the shortest of their hits, so one that pulled alone would have waited in vain.
    """

    def __init__(self, keep_s: float) -> None:
        self._keep_s = keep_s
        self._lock = threading.Lock()
        self._open: dict[tuple[str, bytes], _Verdict] = {}

    def decide(self, worker: str, num_ranks: int, prompt: bytes, pulls: bool) -> bool:
        now = time.monotonic()
        with self._lock:
            self._open = {
                k: v for k, v in self._open.items() if v.expires_at > now and v.num_unheard
            }
            verdict = self._open.setdefault(
                (worker, prompt), _Verdict(pulls, num_ranks, now + self._keep_s)
            )
            verdict.num_unheard -= 1
            return verdict.pulls


class Weigher:
    def __init__(
        self,
        incarnation: bytes,
        config: Config,
        contents: Contents,
        directory: Directory,
        puller: Puller,
        find_peer: PeerFinder,
        gauges: Gauges,
        counters: Counters,
    ) -> None:
        self.verdicts = Verdicts(config.timeouts.call_s)
        self._incarnation = incarnation
        self._mode = config.cache.pull
        self._call_s = config.timeouts.call_s
        self._contents = contents
        self._directory = directory
        self._puller = puller
        self._find_peer = find_peer
        self._gauges = gauges
        self._counters = counters

    def weigh(self, survey: Survey, *, is_agreed: bool, with_ranks: bool) -> int:
        """Keeps the survey to the worker's own shards if that is sooner, and returns the blocks
        so given up. `with_ranks` is for a choice that every rank makes, each on its shard."""
        if (
            self._mode == "always"
            or (is_agreed and self._mode == "auto")
            or not survey.has_claims()
        ):
            return 0
        members, rank = self._directory.last_known(), survey.reader.rank
        worker = members.workers.get(rank.worker)
        is_listed = worker is not None and worker.profile == rank.profile
        ranks = worker.ranks if worker and is_listed else ((self._incarnation, rank),)
        own = {shard for shard, _ in ranks}
        if self._mode == "auto":
            prefill = self._gauges.prefill.get(rank.worker) or members.prefill_speed(rank.worker)
            if not prefill or self._pulls(survey, members, ranks, prefill, with_ranks):
                return 0
        hoped = survey.hit()
        survey.keep_to(own)
        if num_blocks := hoped - survey.hit():
            self._counters.add("declined_pulls")
        return num_blocks

    def _pulls(
        self,
        survey: Survey,
        members: Members,
        ranks: tuple[tuple[bytes, RankRecord], ...],
        prefill: float,
        with_ranks: bool,
    ) -> bool:
        own, hoped = {shard for shard, _ in ranks}, survey.hit()
        if not (gain := hoped - survey.hit(among=own)):
            return True
        remote = survey.beyond(hoped, own)
        seconds, num_bytes = max(self._cost(survey, remote, members, *each) for each in ranks)
        if num_bytes < MIN_TIMED_BYTES:
            return True
        rank = survey.reader.rank
        speeds = Speeds(prefill_tokens_per_s=prefill, link_bytes_per_s=num_bytes / seconds)
        pulls = should_pull(gain * rank.profile.namespace.block_size, num_bytes, speeds)
        if with_ranks and len(ranks) > 1:
            with contextlib.suppress(KVClusterError):  # then that rank will miss anyway
                first, deadline = members.shards[ranks[0][0]], time.monotonic() + self._call_s
                is_here = first.incarnation == self._incarnation
                keeper = self.verdicts if is_here else self._find_peer(first, deadline)
                pulls = keeper.decide(rank.worker, len(ranks), survey.last_hash, pulls)
        if not pulls:
            self._probe(survey, remote)
        return pulls

    def _cost(
        self,
        survey: Survey,
        remote: dict[frozenset[bytes], Cells],
        members: Members,
        shard: bytes,
        rank: RankRecord,
    ) -> tuple[float, int]:
        """One rank's seconds and bytes."""
        sizes = np.array(
            [
                self._contents.page_bytes(tag) * (tag in rank.slice_tags)
                for tag in survey.reader.tags
            ]
        )
        pieces = Counter[frozenset[bytes]]()
        for owners, cells in remote.items():
            if num_bytes := int(sizes[survey.blocks_and_rows(cells)[1]].sum()):
                pieces[owners] = num_bytes
        speeds = (
            self._gauges.link_speeds()
            if shard == self._incarnation
            else members.shards[shard].link_speeds
        )
        owned = ((size, map(survey.shards.__getitem__, owners)) for owners, size in pieces.items())
        return pull_seconds(speeds, owned), pieces.total()

    def _probe(self, survey: Survey, remote: dict[frozenset[bytes], Cells]) -> None:
        """An unused link is not measured, so time some pages over it, off the load's path."""
        for incarnation in set().union(*remote):
            owner = survey.shards[incarnation]
            link = self._gauges.link(owner)
            if link.claim_probe():
                claimed = [cells for owners, cells in remote.items() if incarnation in owners]
                keys = survey.keys(np.sort(np.concatenate(claimed)))
                num_bytes = max(min(_PROBE_BYTES, int(link.value)), 2 * MIN_TIMED_BYTES)
                keys = keys[: num_bytes // min(map(self._contents.page_bytes, keys)) + 1]
                threading.Thread(
                    target=self._puller.probe,
                    args=(owner, keys),
                    name="kvcluster-probe",
                    daemon=True,
                ).start()
