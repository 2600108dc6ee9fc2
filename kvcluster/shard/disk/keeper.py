"""Takes a shard's disk from opening to serving, and records invalidations on it.

    opening ──► waiting ──► scanning ──► ready          A disk that cannot be opened, or whose
                for the supervisor's roll call          slab is deleted, is `failed`.

All I/O is on threads of its own, so the tiers of memory serve whatever the disk does.
"""

import logging
import threading
import time
from pathlib import Path

from kvcluster.background import Loop
from kvcluster.config.schema import Config
from kvcluster.disk.folder import Folder, FolderInUseError
from kvcluster.errors import DiskError, one_line
from kvcluster.protocol.records import DiskState, Placement
from kvcluster.shard.contents import Contents
from kvcluster.shard.disk.health import Health
from kvcluster.shard.disk.volume import Volume
from kvcluster.shard.publisher import Publisher
from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.disk.roll_call import Notice, SlabReport

logger = logging.getLogger(__name__)


class DiskKeeper:
    def __init__(
        self, config: Config, placement: Placement, contents: Contents, health: Health
    ) -> None:
        self.state: DiskState = "opening"
        self.volume: Volume | None = None
        self.refusal: DiskError | None = None
        """Why the disk could not be opened. It is tried again at every heartbeat."""
        self.awaited: frozenset[bytes] = frozenset()
        self._place = Path(config.pool.disk_path or ""), config.name, placement.disk_folder
        self.path = str(Path(*self._place))
        self._disk_size = config.pool.disk_size or 0
        self._timeouts = config.timeouts
        self._contents = contents
        self._health = health
        self._since = time.monotonic()
        self._is_admitted = False
        self._saved = threading.Condition()
        # Apart, so that no invalidation waits for a scan or for the journal.
        period_s = config.timeouts.heartbeat_s
        self._header_loop = Loop("ledger", self._save, period_s, self._note_failure)
        self._loop = Loop("disk", self._tend, period_s, self._note_failure, self._unlock)

    @property
    def trouble(self) -> str | None:
        """Why it does not serve, if that may need someone to act."""
        if self.awaited:
            return (
                f"{len(self.awaited)} of the disks that last ran with it have not returned, and "
                "may know of an invalidation; without them it starts empty after "
                f"{self._timeouts.disk_wait_s:g} s"
            )
        if self.state == "failed":
            return str(self.refusal or "its slab was deleted; restart the shard for a new one")
        return None

    @property
    def is_settling(self) -> bool:
        """True while a deployment should wait for it, so that a small slab hits from the start."""
        if self.state == "scanning":
            return time.monotonic() - self._since < self._timeouts.lapse_s
        return self.state in ("opening", "waiting") and not (self.awaited or self._health.failure)

    def start(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._loop.start(at_once=True)
        self._header_loop.start()

    def close(self) -> None:
        self._loop.close(wait=False)

    def answer(self, notice: Notice | None) -> SlabReport | None:
        """Takes the supervisor's notice, and returns the next report if the slab is open."""
        if (volume := self.volume) is None:
            return None
        with self._contents:
            if notice and notice.opening != volume.opening:
                notice = None
            if notice:
                self._follow(volume, notice)
            return SlabReport(
                slab=volume.id,
                opening=volume.opening,
                roll=volume.roll,
                is_admitted=self._is_admitted,
                counts=volume.ledger.counts(),
                ledger=None if notice else volume.ledger.copy(),
            )

    def record(self, news: Ledger, timeout_s: float) -> bool:
        """True once the slab has made an invalidation durable."""
        if (volume := self.volume) is None:
            return False
        position = volume.learn(news)
        self._header_loop.wake()
        with self._saved:
            return self._saved.wait_for(lambda: volume.durable_position >= position, timeout_s)

    def _follow(self, volume: Volume, notice: Notice) -> None:
        if notice.ledger:
            volume.learn(notice.ledger)
        was_waiting, self.awaited = bool(self.awaited), notice.awaited
        if self.awaited and not was_waiting:
            logger.warning("%s is not served yet: %s", self.path, self.trouble)
        if notice.roll:
            volume.roll, self._is_admitted = notice.roll, True
            self._loop.wake()
        if notice.ledger or notice.roll:
            self._header_loop.wake()

    def _tend(self) -> None:
        if self.state in ("opening", "failed") and not self._is_admitted:
            self._open()
        if volume := self.volume:
            if self.state == "waiting":
                self._await_admission(volume)
            elif volume.slab.is_deleted:
                self._give_up(volume)
            else:
                volume.tidy_journal()

    def _open(self) -> None:
        try:
            self.volume = Volume(self._contents, Folder(*self._place), self._disk_size)
        except (DiskError, OSError) as error:
            is_early = time.monotonic() - self._since < self._timeouts.lapse_s
            if not (is_early and isinstance(error, FolderInUseError)):
                why = error.strerror if isinstance(error, OSError) else one_line(error)
                self.refusal = DiskError(f"pool.disk_path: cannot use {self.path}: {why}")
                self._enter("failed")
        else:
            self.refusal = None
            self._enter("waiting")

    def _await_admission(self, volume: Volume) -> None:
        with self._contents:
            is_overdue = time.monotonic() - self._since > self._timeouts.disk_wait_s
            if is_overdue and self.awaited:
                logger.warning("%s starts empty, since other disks have not returned", self.path)
                volume.start_over()
                self.awaited = frozenset()
            if not (self._is_admitted and volume.is_on_a_roll):
                return
        self._enter("scanning")
        try:
            volume.restore(self._publish)
            if not self._loop.is_closed:  # or the records that it did not get to would be lost
                volume.tidy_journal(always=True)
        finally:
            self._enter("ready")
            self._contents.note_filled()

    def _publish(self) -> bool:
        self._publisher.await_additions()
        return not self._loop.is_closed

    def _give_up(self, volume: Volume) -> None:
        """Whoever deleted the slab wants its pages gone, and its room back."""
        with self._contents as store:
            store.disk.pause(float("inf"))
            store.sweeper.invalidate_on_disk(lambda _: True)
            store.sweeper.sweep()
        self.volume = None
        self._enter("failed")
        logger.warning("%s: %s", self.path, self.trouble)
        volume.close()
        volume.slab.empty()

    def _unlock(self) -> None:
        self._header_loop.close()  # no header of ours may land on a successor's
        volume, self.volume = self.volume, None
        if volume:
            volume.close()

    def _save(self) -> None:
        if volume := self.volume:
            volume.save_header()
            with self._saved:
                self._saved.notify_all()
            if self._is_admitted and self.state == "waiting":
                self._loop.wake()

    def _enter(self, state: DiskState) -> None:
        if state != self.state:
            # First, so that a lookup finds the restored pages once it has settled.
            self._publisher.sync(wait=True, record_changed=True)
            self.state, self._since = state, time.monotonic()
            self._publisher.sync(wait=False, record_changed=True)

    def _note_failure(self, error: Exception) -> None:
        self._health.fail("failed_disk_writes", error)
