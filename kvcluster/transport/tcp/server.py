"""Moves pages over TCP, from the owner's pool straight into the puller's.

    puller: magic, ticket, number of pages, this stream's number, number of streams
    owner:  1 (or 0: no such ticket), the stream's share of the bytes, their checksum
            and on stream 0, once all have been sent: 1 (or 0: lease lost)

One connection keeps only one core busy at each end, so a large pull takes several. Stream 0
redeems the ticket, and each of the others may join it once. Both ends already know the keys and
sizes, so no length is ever taken from the wire.
"""

import os
import socket
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Protocol

from kvcluster.errors import TransferError, one_line
from kvcluster.memory.extents import Extent
from kvcluster.memory.mapping import PoolMemory
from kvcluster.rpc.sockets import Acceptor, hang_up
from kvcluster.transport.tcp.stream import Cargo, Readable
from kvcluster.transport.tcp.wire import Wire

TICKET_BYTES = 16
_MAGIC = b"KVC1"
_REQUEST = struct.Struct(f"<4s{TICKET_BYTES}sIBB")
_REQUEST_TIMEOUT_S = 2.0
MAX_STRANGERS = 128
"""Connections that have not shown a ticket yet."""
_MAX_STREAMS = 4
_STREAM_BYTES = 8 << 20  # which pays for a connection and its two threads


class Tickets(Protocol):
    def redeem(self, ticket: bytes, num_pages: int) -> tuple[list[bytes], list[Extent]] | None:
        """The first keys and pages that the ticket is for. Only the first call gets them."""

    def settle(self, ticket: bytes) -> bool:
        """Ends the ticket's lease. True if the pages were held until now."""


class TcpServer:
    def __init__(self, host: str, memory: Readable, tickets: Tickets, timeout_s: float) -> None:
        self._memory = memory
        self._tickets = tickets
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._awaited: dict[bytes, tuple[Cargo, Future[None]]] = {}  # by the request to come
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
            return Wire(sock, time.monotonic() + _REQUEST_TIMEOUT_S).read(_REQUEST.size)
        finally:
            with self._lock:
                self._strangers.pop(sock, None)

    def _serve(self, sock: socket.socket) -> None:
        request = bytes(self._read_request(sock))
        magic, ticket, num_pages, stream, num_streams = _REQUEST.unpack(request)
        wire = Wire(sock, time.monotonic() + self._timeout_s)
        is_first = magic == _MAGIC and stream == 0 and 0 < num_streams <= _MAX_STREAMS
        if awaited := self._awaited.pop(request, None):
            cargo, sent = awaited
            try:
                self._send(wire, cargo, stream)
            finally:
                sent.set_result(None)
        elif is_first and (loan := self._tickets.redeem(ticket, num_pages)):
            self._lead(wire, ticket, *loan, num_streams)
        else:
            wire.write(b"\0")

    def _lead(
        self, wire: Wire, ticket: bytes, keys: list[bytes], pages: list[Extent], num_streams: int
    ) -> None:
        cargo = Cargo(keys, pages, num_streams)
        others = {
            _REQUEST.pack(_MAGIC, ticket, len(pages), stream, num_streams): Future[None]()
            for stream in range(1, num_streams)
        }
        try:
            self._awaited.update({request: (cargo, sent) for request, sent in others.items()})
            self._send(wire, cargo, 0)
            # A stream that reads on after the lease has ended could send another page's bytes.
            if wait(others.values(), wire.deadline - time.monotonic()).not_done:
                raise TimeoutError
        finally:
            for request in others:
                self._awaited.pop(request, None)
            held = self._tickets.settle(ticket)
        wire.write(bytes([held]))

    def _send(self, wire: Wire, cargo: Cargo, stream: int) -> None:
        wire.write(b"\1")
        cargo.send(stream, wire, self._memory)


def pull(
    address: tuple[str, int],
    ticket: bytes,
    keys: Sequence[bytes],
    memory: PoolMemory,
    pages: Sequence[Extent],
    deadline: float,
) -> None:
    """Fills `pages`, or raises `TransferError` and leaves anything in them. Either way, nothing
    is written afterwards."""
    num_bytes, spare_cores = sum(size for _, size in pages), len(os.sched_getaffinity(0)) // 2
    num_streams = max(min(num_bytes // _STREAM_BYTES, spare_cores, _MAX_STREAMS), 1)
    cargo = Cargo(keys, pages, num_streams)

    def connect(stream: int) -> Wire:
        sock = socket.create_connection(address, max(deadline - time.monotonic(), 1e-3))
        sockets.enter_context(sock)
        hang_ups.callback(hang_up, sock)
        wire = Wire(sock, deadline)
        wire.write(_REQUEST.pack(_MAGIC, ticket, len(pages), stream, num_streams))
        if wire.read(1) == b"\1":
            return wire
        if stream:
            raise ConnectionAbortedError("its first stream has ended")
        raise TransferError("the owner refused the ticket", "ticket")

    try:
        # On a failure: wake the threads, wait for them, and only then close their sockets.
        with (
            ExitStack() as sockets,
            ThreadPoolExecutor(_MAX_STREAMS, "kvcluster-stream") as threads,
            ExitStack() as hang_ups,
        ):
            first = connect(0)
            others = [
                threads.submit(cargo.receive, n, connect(n), memory) for n in range(1, num_streams)
            ]
            intact = [cargo.receive(0, first, memory), *(each.result() for each in others)]
            held = first.read(1) == b"\1"
    except (TimeoutError, BlockingIOError):
        raise TransferError(f"the pull from {address[0]} ran out of time", "timeout") from None
    except OSError as error:
        raise TransferError(f"the pull from {address[0]} broke: {one_line(error)}") from None
    if not held:
        raise TransferError("the owner's lease ran out during the pull", "lease")
    if not all(intact):
        raise TransferError(f"a page from {address[0]} failed its checksum", "checksum")
