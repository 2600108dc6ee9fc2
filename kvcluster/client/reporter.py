"""How a worker's requests ended, sent to its shard, since an engine is no Ray process."""

import contextlib
from collections import Counter
from collections.abc import Mapping

from kvcluster.background import Loop
from kvcluster.client.load import Load
from kvcluster.client.session import SessionKeeper
from kvcluster.errors import KVClusterError
from kvcluster.keys.hasher import BlockHashes
from kvcluster.metrics.counters import Counters
from kvcluster.pool.parts import RankLayout
from kvcluster.protocol.engine import Held
from kvcluster.store.hits import needed


class MetricsReporter:
    """Its names are those of `catalogue.FROM_ENGINES`."""

    def __init__(
        self,
        sessions: SessionKeeper,
        stats: Counters,
        layout: RankLayout,
        rank: int,
        period_s: float,
    ) -> None:
        self.sees_every_request = True
        """False for an engine that loads only known hits. It adds `requests`, `prompt_tokens`
        and the other misses itself."""
        self._sessions = sessions
        self._stats = stats
        self._layout = layout
        self._is_first = rank == 0  # every rank sees each request, and one speaks for them
        self._counters = Counters()
        self._session = b""
        self._sent: Counter[str] = Counter()
        self._sent_to_earlier: Counter[str] = Counter()
        self._loop = Loop("metrics", self._report, period_s)
        self._loop.start()

    def add(self, counts: Mapping[str, int]) -> None:
        if self._is_first:
            for name, count in counts.items():
                self._counters.add(name, count)

    def note_uncacheable(self, reason: str) -> None:
        self.add({"requests": int(self.sees_every_request), f"uncacheable.{reason}": 1})

    def note_load(self, hashes: BlockHashes, load: Load, failure: str | None) -> None:
        """Call it once the load is closed. One whose hit was never read is no request's answer."""
        if load.copied_tokens is not None:
            self.add(self._by_source(load, load.copied_tokens))
        elif load.failure:
            self.add({f"misses.{load.failure}": 1})
        elif not load.held.num_blocks:
            self.add({f"misses.{failure or _why_nothing(hashes, load.held)}": 1})
        else:
            return
        if self.sees_every_request:
            self.add({"requests": 1, "prompt_tokens": hashes.num_tokens})

    def close(self) -> None:
        self._loop.close()
        self._report()

    def _by_source(self, load: Load, copied_tokens: int) -> dict[str, int]:
        """Shares the tokens out as the hit's bytes were."""
        blocks = load.held.num_blocks
        sizes = (part.page_bytes * len(needed(part.tail, blocks)) for part in self._layout.parts)
        hit_bytes, counts, left = sum(sizes) or 1, {}, copied_tokens
        for source, num_bytes in load.pulled_bytes.items():
            counts[f"hit_tokens.{source}"] = share = min(load.tokens * num_bytes // hit_bytes, left)
            left -= share
        return counts | {"hit_tokens.local": left}

    def _report(self) -> None:
        with contextlib.suppress(KVClusterError):  # then the next report has these counts too
            self._send()

    def _send(self) -> None:
        totals = Counter(self._counters.snapshot())
        for name, count in self._stats.snapshot().items():
            if name.startswith(("failed_loads.", "failed_saves.")):
                totals[name] += count
        if totals != self._sent:
            session = self._sessions.current()
            if session.id != self._session:
                self._session, self._sent_to_earlier = session.id, self._sent
            session.calls.count(session.id, totals - self._sent_to_earlier)
            self._sent = totals


def _why_nothing(hashes: BlockHashes, held: Held) -> str:
    if not hashes.num_loadable_blocks:
        return "short"
    return held.failure or ("declined" if held.declined_blocks else "cold")
