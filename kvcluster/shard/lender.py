"""The owner's side of a pull: leases under single-use tickets."""

import secrets
import time
from dataclasses import dataclass

from kvcluster.errors import DeviceStuckError, TransferError, UnavailableError
from kvcluster.memory.extents import Extent
from kvcluster.protocol.engine import Offer
from kvcluster.shard.contents import Contents
from kvcluster.store.records import LeaseId
from kvcluster.store.store import Store
from kvcluster.transport.nccl.links import NcclLinks
from kvcluster.transport.tcp.server import TICKET_BYTES


@dataclass(frozen=True)
class _Loan:
    keys: list[bytes]
    offsets: list[int]
    expires_at: float


class Lender:
    """Implements the pulls of `PeerApi`, and `Tickets` for the TCP server."""

    def __init__(
        self, incarnation: bytes, contents: Contents, links: NcclLinks | None, lease_s: float
    ) -> None:
        self._incarnation = incarnation
        self._contents = contents
        self._links = links
        self._lease_s = lease_s
        self._unredeemed: dict[bytes, _Loan] = {}
        self._leased_in: dict[bytes, list[Store]] = {}

    def offer(
        self, incarnation: bytes, keys: list[bytes], wanted: list[int], is_use: bool = True
    ) -> Offer:
        self._require(incarnation)
        ticket = secrets.token_bytes(TICKET_BYTES)
        found: list[int | None] = [None] * len(keys)
        base = self._contents.pool_bytes
        with self._contents:
            leased_in = self._leased_in[ticket] = []
            # The whole chain is leased, so that its tail does not become fresher than its head.
            for store, start in zip(self._contents.stores, (0, base), strict=False):
                own = store.pin(LeaseId(ticket, 0), keys, self._lease_s, is_use=is_use)
                if any(offset is not None for offset in own):
                    leased_in.append(store)
                for position, offset in enumerate(own):
                    if offset is not None and found[position] is None:
                        found[position] = start + offset
        offsets = [found[position] for position in wanted]
        lent = {
            keys[p]: offset for p, offset in zip(wanted, offsets, strict=True) if offset is not None
        }
        if not lent:
            self.settle(ticket)
            return Offer(b"", offsets)
        self._unredeemed[ticket] = _Loan(
            list(lent), list(lent.values()), time.monotonic() + self._lease_s
        )
        return Offer(ticket, offsets, tcp_only=max(lent.values()) >= base)

    def confirm(self, incarnation: bytes, keys: list[bytes]) -> list[bool]:
        self._require(incarnation)
        with self._contents:
            return self._contents.has(keys)

    def redeem(self, ticket: bytes, num_pages: int) -> tuple[list[bytes], list[Extent]] | None:
        loan = self._unredeemed.pop(ticket, None)
        if loan is None:
            return None
        if not 0 < num_pages <= len(loan.keys) or time.monotonic() > loan.expires_at:
            self.settle(ticket)
            return None
        keys = loan.keys[:num_pages]
        return keys, self._contents.extents(keys, loan.offsets[:num_pages])

    def settle(self, ticket: bytes) -> bool:
        self._unredeemed.pop(ticket, None)
        with self._contents:
            held = [each.release(LeaseId(ticket, 0)) for each in self._leased_in.pop(ticket, ())]
        return bool(held) and all(held)

    def expire(self) -> None:
        for ticket, loan in list(self._unredeemed.items()):
            if time.monotonic() > loan.expires_at:
                self.settle(ticket)

    def nccl_claim(self, token: bytes, caller: bytes) -> bytes | None:
        return self._links.claim(token, caller) if self._links else None

    def nccl_unclaim(self, token: bytes) -> None:
        if self._links:
            self._links.unclaim(token)

    def nccl_join(self, token: bytes, caller: bytes, unique_id: bytes) -> bool:
        return self._links is not None and self._links.join(token, caller, unique_id)

    def nccl_send(
        self, token: bytes, caller: bytes, ticket: bytes, runs: list[int], timeout_s: float
    ) -> list[int]:
        loan = self.redeem(ticket, sum(runs))
        if loan is None or self._links is None:
            raise TransferError("the owner refused the ticket", "ticket")
        if any(page.offset >= self._contents.pool_bytes for page in loan[1]):
            self.settle(ticket)
            raise TransferError("NCCL cannot send from the host tier", "ticket")
        try:
            sums = self._links.send(token, caller, *loan, runs, timeout_s)
        except DeviceStuckError as error:  # stuck here, which puts no page of the caller's at risk
            raise TransferError(str(error), "nccl") from None
        finally:
            held = self.settle(ticket)
        if not held:
            raise TransferError("the owner's lease ran out during the pull", "lease")
        return sums

    def _require(self, incarnation: bytes) -> None:
        if incarnation != self._incarnation:
            raise UnavailableError("the owner has restarted")
