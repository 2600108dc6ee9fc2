"""The reader's end of the TCP transport."""

import os
import socket
import threading
import time
from collections.abc import Collection

from kvcluster.errors import TransferError, one_line
from kvcluster.memory.medium import Medium
from kvcluster.protocol.peer import PeerApi
from kvcluster.protocol.records import ShardRecord
from kvcluster.transport.interface import Transfer
from kvcluster.transport.tcp import stream
from kvcluster.transport.tcp.wire import Wire

_MAX_CONCURRENCY = 4
_MAX_IDLE = 64


class TcpTransport:
    name = "tcp"
    range_bytes = 16 << 20

    def __init__(self) -> None:
        # One connection keeps only one core busy at each end, so a large read takes several.
        self.concurrency = max(min(len(os.sched_getaffinity(0)) // 2, _MAX_CONCURRENCY), 2)
        self._lock = threading.Lock()
        self._idle: dict[socket.socket, tuple[tuple[str, int], float]] = {}
        """Each connection's address, and the time at which it is too old to use. Oldest first."""

    def joins(self, owner: ShardRecord, peer: PeerApi, tier: int, destination: Medium) -> bool:
        return True

    def read(self, transfer: Transfer) -> bool:
        address = transfer.owner.tcp_address
        try:
            sock = self._take_idle(address) or socket.create_connection(
                address, max(transfer.deadline - time.monotonic(), 1e-3)
            )
            try:
                _exchange(Wire(sock, transfer.deadline), transfer)
            except BaseException:
                sock.close()
                raise
        except (TimeoutError, BlockingIOError):
            raise TransferError(f"the pull from {address[0]} ran out of time", "timeout") from None
        except OSError as error:
            raise TransferError(f"the pull from {address[0]} broke: {one_line(error)}") from None
        with self._lock:
            self._idle[sock] = address, time.monotonic() + stream.IDLE_S / 2
        self._close_idle(keep=_MAX_IDLE)
        return True

    def tidy(self, live: Collection[bytes] | None) -> None:
        self._close_idle(keep=_MAX_IDLE)

    def close(self) -> None:
        self._close_idle(keep=0)

    def _take_idle(self, address: tuple[str, int]) -> socket.socket | None:
        with self._lock:
            for sock, (its_address, stale_at) in reversed(self._idle.items()):
                if its_address == address and time.monotonic() < stale_at:
                    del self._idle[sock]
                    return sock
        return None

    def _close_idle(self, keep: int) -> None:
        with self._lock:
            for sock, (_, stale_at) in list(self._idle.items()):
                if len(self._idle) <= keep and time.monotonic() < stale_at:
                    break
                del self._idle[sock]
                sock.close()


def _exchange(wire: Wire, transfer: Transfer) -> None:
    wire.write(stream.request_for(transfer.ticket, transfer.pages))
    if wire.read(1) != b"\1":
        raise TransferError("the owner refused the ticket", "ticket")
    checksum = stream.receive_pages(wire, transfer.keys, transfer.destination)
    trailer = wire.read(len(checksum) + 1)
    if trailer[-1] != 1:
        raise TransferError("the owner's lease ran out during the pull", "lease")
    if trailer[:-1] != checksum:
        host = transfer.owner.tcp_address[0]
        raise TransferError(f"a page from {host} failed its checksum", "checksum")
