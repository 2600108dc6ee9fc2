"""The owner's side of a read by another shard: its pages leased under a ticket."""

import secrets
from dataclasses import dataclass

from kvcluster.errors import TransferError
from kvcluster.memory.medium import Slots
from kvcluster.protocol.peer import TICKET_BYTES, ReadGrant
from kvcluster.shard.contents import Contents
from kvcluster.store.leases import LeaseId
from kvcluster.store.records import Location
from kvcluster.transport.interface import Leased


@dataclass(frozen=True)
class _Ticket:
    keys: list[bytes]
    unread: dict[int, Location]
    """By position in `keys`."""


class ReadLeases:
    """Implements the transports' `Tickets`."""

    def __init__(self, contents: Contents, lease_s: float) -> None:
        self._contents = contents
        self._lease_s = lease_s
        self._tickets: dict[bytes, _Ticket] = {}  # changed only under the shard's lock

    def begin(self, keys: list[bytes], wanted: list[int], is_use: bool) -> ReadGrant:
        ticket = secrets.token_bytes(TICKET_BYTES)
        with self._contents as store:
            # The whole chain is leased, so that its tail does not become fresher than its head.
            located = store.begin_read(LeaseId(ticket, 0), keys, self._lease_s, is_use=is_use)
            found = [located[position] for position in wanted]
            unread = {position: at for position, at in enumerate(found) if at}
            self._tickets[ticket] = _Ticket([keys[position] for position in wanted], unread)
            if not unread:
                self.end(ticket)
        tiers = [at.tier if at else None for at in found]
        return ReadGrant(ticket if unread else b"", tiers, [at.offset if at else 0 for at in found])

    def open_range(self, ticket: bytes, pages: list[int]) -> Leased:
        if (found := self._tickets.get(ticket)) and pages:
            with self._contents as store:
                is_good = store.renew(LeaseId(ticket, 0), self._lease_s)
                locations = list(filter(None, map(found.unread.get, pages)))
                keys = [found.keys[position] for position in pages if position in found.unread]
                sizes = set(store.sizes_of(keys))
            if is_good and len(locations) == len(pages) == len(set(pages)):
                tiers, offsets = zip(*locations, strict=True)
                if len(set(tiers)) == len(sizes) == 1:
                    return Leased(keys, Slots(self._contents.media[tiers[0]], offsets, sizes.pop()))
        raise TransferError("the owner refused the ticket", "ticket")

    def close_range(self, ticket: bytes, pages: list[int]) -> bool:
        with self._contents as store:
            if (found := self._tickets.get(ticket)) is None:
                return False
            is_good = store.renew(LeaseId(ticket, 0), self._lease_s)
            is_good &= all([found.unread.pop(position, None) for position in pages])  # noqa: C419
            if not (is_good and found.unread):
                self.end(ticket)
            return is_good

    def end(self, ticket: bytes) -> None:
        with self._contents as store:
            if self._tickets.pop(ticket, None):
                store.release(LeaseId(ticket, 0))

    def tidy(self) -> None:
        """Forgets the tickets whose leases have expired or are void."""
        with self._contents as store:
            for ticket in list(self._tickets):
                if not store.renew(LeaseId(ticket, 0), 0):
                    self.end(ticket)
