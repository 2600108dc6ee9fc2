"""Moves pages over TCP, from the owner's pool straight into the puller's.

    puller: magic, ticket, number of pages
    owner:  1 (or 0: no such ticket), the pages, a checksum for each, 1 (or 0: lease lost)

Both ends already know the keys and sizes, so no length is ever taken from the wire.
"""

import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from kvcluster.errors import TransferError, one_line
from kvcluster.rpc.sockets import Acceptor, hang_up
from kvcluster.transfer.checksum import checksum
from kvcluster.transfer.extents import Extent, batches
from kvcluster.transfer.mapping import PoolMemory

TICKET_BYTES = 16
_MAGIC = b"KVC1"
_REQUEST = struct.Struct(f"<4s{TICKET_BYTES}sI")
_REQUEST_TIMEOUT_S = 2.0
MAX_STRANGERS = 128
"""Connections that have not shown a ticket yet."""
_BATCH_BYTES = 1 << 20  # still in cache when it is checksummed
_BATCH_PAGES = 512  # under the kernel's limit on buffers in one call


class Tickets(Protocol):
    def redeem(self, ticket: bytes, num_pages: int) -> tuple[list[bytes], list[Extent]] | None:
        """The first keys and pages that the ticket is for. Only the first call gets them."""

    def settle(self, ticket: bytes) -> bool:
        """Ends the ticket's lease. True if the pages were held until now."""


class Readable(Protocol):
    def readable(self, pages: Sequence[Extent]) -> AbstractContextManager[list[memoryview]]: ...


class TcpServer:
    def __init__(self, host: str, memory: Readable, tickets: Tickets, timeout_s: float) -> None:
        self._memory = memory
        self._tickets = tickets
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address: tuple[str, int] = (host, listener.getsockname()[1])
        self._acceptor = Acceptor(listener, self._serve)

    def close(self) -> None:
        self._acceptor.close()

    def _read_request(self, sock: socket.socket) -> bytearray:
        """A puller asks as soon as it connects, so in a crowd it is the oldest who must go."""
        with self._lock:
            self._strangers[sock] = None
            if len(self._strangers) > MAX_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                hang_up(oldest)
        try:
            return _Wire(sock, time.monotonic() + _REQUEST_TIMEOUT_S).read(_REQUEST.size)
        finally:
            with self._lock:
                self._strangers.pop(sock, None)

    def _serve(self, sock: socket.socket) -> None:
        magic, ticket, num_pages = _REQUEST.unpack(self._read_request(sock))
        wire = _Wire(sock, time.monotonic() + self._timeout_s)
        loan = self._tickets.redeem(ticket, num_pages) if magic == _MAGIC else None
        if loan is None:
            wire.write(b"\0")
            return
        keys, pages = loan
        sums: list[int] = []
        try:
            wire.write(b"\1")
            for batch in batches(pages, _BATCH_BYTES, _BATCH_PAGES):
                with self._memory.readable(pages[batch]) as views:
                    sums += map(checksum, keys[batch], views)
                    wire.send(views)
        finally:
            held = self._tickets.settle(ticket)
        wire.write(struct.pack(f"<{len(sums)}Q?", *sums, held))


def pull(
    address: tuple[str, int],
    ticket: bytes,
    keys: Sequence[bytes],
    memory: PoolMemory,
    pages: Sequence[Extent],
    deadline: float,
) -> None:
    """Fills `pages`, or raises `TransferError` and leaves anything in them."""
    sums: list[int] = []
    trailer = struct.Struct(f"<{len(pages)}Q?")
    try:
        with socket.create_connection(address, max(deadline - time.monotonic(), 1e-3)) as sock:
            wire = _Wire(sock, deadline)
            wire.write(_REQUEST.pack(_MAGIC, ticket, len(pages)))
            if wire.read(1) != b"\1":
                raise TransferError("the owner refused the ticket", "ticket")
            for batch in batches(pages, _BATCH_BYTES, _BATCH_PAGES):
                with memory.writable(pages[batch]) as views:
                    wire.receive(views)
                    sums += map(checksum, keys[batch], views)
            *sent_sums, held = trailer.unpack(wire.read(trailer.size))
    except (TimeoutError, BlockingIOError):
        raise TransferError(f"the pull from {address[0]} ran out of time", "timeout") from None
    except OSError as error:
        raise TransferError(f"the pull from {address[0]} broke: {one_line(error)}") from None
    if not held:
        raise TransferError("the owner's lease ran out during the pull", "lease")
    if sums != sent_sums:
        raise TransferError(f"a page from {address[0]} failed its checksum", "checksum")


class _Wire:
    """Whole buffers by a deadline.

    The socket blocks, with the kernel's timeouts and not Python's, so that a batch takes one
    system call and one release of the GIL.
    """

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket = sock
        self._deadline = deadline

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        self.receive([memoryview(data)])
        return data

    def write(self, data: bytes) -> None:
        self.send([memoryview(data)])

    def receive(self, views: list[memoryview]) -> None:
        self._pump(
            views,
            socket.SO_RCVTIMEO,
            lambda rest: self._socket.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0],
        )

    def send(self, views: list[memoryview]) -> None:
        self._pump(views, socket.SO_SNDTIMEO, self._socket.sendmsg)

    def _pump(
        self, views: list[memoryview], option: int, move: Callable[[list[memoryview]], int]
    ) -> None:
        while views:
            left_us = int((self._deadline - time.monotonic()) * 1e6)
            if left_us <= 0:
                raise TimeoutError
            self._socket.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", *divmod(left_us, 10**6))
            )
            moved = move(views)
            if not moved:
                raise ConnectionResetError("the other end closed the connection")
            views = _after(views, moved)


def _after(views: list[memoryview], num_bytes: int) -> list[memoryview]:
    for position, view in enumerate(views):
        if num_bytes < len(view):
            return [view[num_bytes:], *views[position + 1 :]]
        num_bytes -= len(view)
    return []
