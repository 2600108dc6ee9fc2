"""What the actors show of themselves: metrics, a line in their log, and a process title."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Mapping

from kvcluster.metrics import catalogue
from kvcluster.shard.readings import describe_ranks, readings, status_line
from kvcluster.shard.shard import Shard
from kvcluster_actors.exporter import Exporter

logger = logging.getLogger(__name__)

_EXPORT_S = 1.0
_LOG_S = 60.0
_MAX_NAMED_SHARDS = 4


class _StatusLog:
    def __init__(self) -> None:
        self._subject: str | None = None
        self._written_at = -math.inf

    def offer(self, subject: str, detail: str) -> None:
        """Writes the line if its subject has changed, or the last one is old."""
        if subject != self._subject or time.monotonic() > self._written_at + _LOG_S:
            self._subject, self._written_at = subject, time.monotonic()
            print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {subject}{detail}", flush=True)


class ShardMonitor:
    def __init__(self, deployment: str, shard: Shard, actor: object) -> None:
        self._deployment = deployment
        self._shard = shard
        self._actor = actor
        self._log = _StatusLog()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvcluster-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        name = self._shard.describe().name
        exporter = Exporter(catalogue.OF_SHARD, deployment=self._deployment, shard=name)
        while not self._closed.wait(_EXPORT_S):
            try:
                self._show(exporter)
            except Exception:  # this thread must outlive any one failure
                logger.exception("%s could not export its metrics", name)

    def _show(self, exporter: Exporter) -> None:
        record = self._shard.describe()
        if record.stats is None:
            return
        values = readings(record.stats, len(record.ranks)) | self._shard.engine_counts.snapshot()
        exporter.export(values)
        for transport, seconds in self._shard.take_transfer_times():
            exporter.observe((catalogue.TRANSFER_SECONDS, (transport,)), seconds)
        title = f"{self._actor!r}: {describe_ranks(record.ranks)}"
        self._log.offer(
            title + (", draining" if record.draining else ""),
            f"; {status_line(record.stats, values)}",
        )
        # Ray reads an actor's repr once, before any engine has attached. But after every call it
        # titles the process by the name of the actor's class, and the dashboard shows that title.
        type(self._actor).__name__ = f"ShardActor {title}"


class SupervisorMonitor:
    """For the supervisor's own thread."""

    def __init__(self, deployment: str) -> None:
        self._deployment = deployment
        self._exporter: Exporter | None = None
        self._log = _StatusLog()
        self._incarnations: dict[str, bytes] = {}
        self._restarts: Counter[str] = Counter()
        self._answered: set[str] = set()

    def hear(self, actor_name: str, shard: str, incarnation: bytes) -> None:
        """By the actor's name, since a new node's shard may take the name of one that left."""
        self._answered.add(shard)
        self._restarts[shard] += self._incarnations.get(actor_name, incarnation) != incarnation
        self._incarnations[actor_name] = incarnation

    def end_round(self, waiting: Mapping[str, str], failures: Mapping[str, object]) -> None:
        serving, self._answered = self._answered - waiting.keys(), set()
        states = {"serving": len(serving), "waiting": len(waiting), "failed": len(failures)}
        troubles = sorted(f"; {name}: {why}" for name, why in {**waiting, **failures}.items())
        self._log.offer(
            f"{self._deployment}: {', '.join(f'{n} {state}' for state, n in states.items())}",
            f", {self._restarts.total()} restarts{''.join(troubles[:_MAX_NAMED_SHARDS])}",
        )
        try:
            self._exporter = self._exporter or Exporter(
                catalogue.OF_SUPERVISOR, deployment=self._deployment
            )
            self._exporter.export({(catalogue.SHARDS, (k,)): n for k, n in states.items()})
            self._exporter.export(
                {(catalogue.RESTARTS, (k,)): n for k, n in self._restarts.items()}
            )
        except Exception:  # the supervisor's thread must outlive any one failure
            logger.exception("the supervisor could not export its metrics")
