"""The owner's side of a read by another shard, or from disk: pages leased under a ticket."""

import secrets
import time
from dataclasses import dataclass, field

from kvcluster.config.schema import Timeouts
from kvcluster.errors import TransferError
from kvcluster.memory.medium import Slots
from kvcluster.protocol.peer import TICKET_BYTES, ReadGrant
from kvcluster.shard.contents import Contents
from kvcluster.shard.disk.reader import DiskReader, Staged
from kvcluster.store.leases import LeaseId
from kvcluster.store.records import DISK, Location
from kvcluster.transport.interface import Leased


@dataclass(frozen=True)
class _Ticket:
    keys: list[bytes]
    unread: dict[int, Location]
    """By position in `keys`."""
    staged: dict[tuple[int, ...], tuple[Staged, float]] = field(default_factory=dict)
    """By their positions, the ranges that wait in a stage, and since when."""


class ReadLeases:
    """Implements the transports' `Tickets`."""

    def __init__(self, contents: Contents, timeouts: Timeouts, disk: DiskReader | None) -> None:
        self._contents = contents
        self._lease_s, self._pull_s = timeouts.lease_s, timeouts.pull_s
        self._disk = disk
        self._tickets: dict[bytes, _Ticket] = {}  # changed only under the shard's lock

    def begin(self, keys: list[bytes], wanted: list[int], is_use: bool) -> ReadGrant:
        ticket = secrets.token_bytes(TICKET_BYTES)
        with self._contents as store:
            # The whole chain is leased, so that its tail does not become fresher than its head.
            located = store.begin_read(
                LeaseId(ticket, 0), keys, self._lease_s, is_use=is_use, tiers=range(DISK + 1)
            )
            found = [located[position] for position in wanted]
            unread = {position: at for position, at in enumerate(found) if at}
            self._tickets[ticket] = _Ticket([keys[position] for position in wanted], unread)
            if not unread:
                self.end(ticket)
        tiers = [at.tier if at else None for at in found]
        return ReadGrant(ticket if unread else b"", tiers, [at.offset if at else 0 for at in found])

    def stage(self, ticket: bytes, pages: list[int]) -> list[Location] | None:
        """As `PeerApi.stage`. The range keeps its room in the stage until it is closed."""
        with self._contents as store:
            found = self._tickets.get(ticket)
            is_good = store.renew(LeaseId(ticket, 0), self._lease_s)
            tiers = [at.tier for at in map(found.unread.get, set(pages)) if at] if found else []
        if not (self._disk and found and is_good and pages and tiers == [DISK] * len(pages)):
            raise TransferError("the owner refused the ticket", "ticket")
        if (staged := self._disk.stage([found.keys[position] for position in pages])) is None:
            return None
        with self._contents:
            if ticket not in self._tickets or tuple(pages) in found.staged:
                staged.release()
                raise TransferError("the owner's lease ran out during the read", "lease")
            found.staged[tuple(pages)] = staged, time.monotonic()
            found.unread.update(zip(pages, staged.locations, strict=True))
        return staged.locations

    def open_range(self, ticket: bytes, pages: list[int]) -> Leased:
        if (found := self._tickets.get(ticket)) and pages:
            with self._contents as store:
                is_good = store.renew(LeaseId(ticket, 0), self._lease_s)
                locations = list(filter(None, map(found.unread.get, pages)))
                keys = [found.keys[position] for position in pages if position in found.unread]
                staged, _ = found.staged.get(tuple(pages), (None, 0))
                sizes = {staged.page_bytes} if staged else set(store.sizes_of(keys))
            if is_good and len(locations) == len(pages) == len(set(pages)):
                tiers, offsets = zip(*locations, strict=True)
                if len(set(tiers)) == len(sizes) == 1 and (staged or tiers[0] < DISK):
                    return Leased(keys, Slots(self._contents.media[tiers[0]], offsets, sizes.pop()))
        raise TransferError("the owner refused the ticket", "ticket")

    def close_range(self, ticket: bytes, pages: list[int]) -> bool:
        with self._contents as store:
            if (found := self._tickets.get(ticket)) is None:
                return False
            is_good = store.renew(LeaseId(ticket, 0), self._lease_s)
            is_good &= all([found.unread.pop(position, None) for position in pages])  # noqa: C419
            if staged := found.staged.pop(tuple(pages), None):
                staged[0].release()
            if not (is_good and found.unread):
                self.end(ticket)
            return is_good

    def end(self, ticket: bytes) -> None:
        with self._contents as store:
            if found := self._tickets.pop(ticket, None):
                store.release(LeaseId(ticket, 0))
                for staged, _ in found.staged.values():
                    staged.release()

    def tidy(self) -> None:
        """Ends the tickets whose leases have expired or are void, or that block a stage."""
        overdue = time.monotonic() - self._pull_s
        with self._contents as store:
            for ticket, found in list(self._tickets.items()):
                is_blocking = any(since < overdue for _, since in found.staged.values())
                if is_blocking or not store.renew(LeaseId(ticket, 0), 0):
                    self.end(ticket)
