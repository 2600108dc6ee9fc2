"""The owner's end of the TCP transport. It sends straight from each tier."""

import socket
import threading
import time

from kvcluster.errors import TransferError
from kvcluster.rpc.sockets import Acceptor, hang_up
from kvcluster.transport.interface import Leased, Tickets
from kvcluster.transport.tcp import stream
from kvcluster.transport.tcp.wire import Wire

_REQUEST_TIMEOUT_S = 2.0
MAX_STRANGERS = 128
"""Connections that have not shown a ticket yet."""


class TcpServer:
    def __init__(self, host: str, tickets: Tickets, timeout_s: float) -> None:
        """`timeout_s` is the most that one range may take."""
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

    def _serve(self, sock: socket.socket) -> None:
        wire = Wire(sock, time.monotonic() + _REQUEST_TIMEOUT_S)
        try:
            asked = self._first_request(sock, wire)
            while True:
                self._send(wire, *asked)
                wire.deadline = time.monotonic() + stream.IDLE_S
                asked = self._request(wire)
        except TransferError:
            wire.write(b"\0")

    def _first_request(self, sock: socket.socket, wire: Wire) -> tuple[bytes, list[int], Leased]:
        """A reader asks as soon as it connects, so in a crowd it is the oldest who must go."""
        with self._lock:
            self._strangers[sock] = None
            if len(self._strangers) > MAX_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                hang_up(oldest)
        try:
            return self._request(wire)
        finally:
            with self._lock:
                self._strangers.pop(sock, None)

    def _request(self, wire: Wire) -> tuple[bytes, list[int], Leased]:
        magic, ticket, count = stream.REQUEST.unpack(wire.read(stream.REQUEST.size))
        if magic != stream.MAGIC or not count:
            raise TransferError("the request is malformed", "ticket")
        pages = stream.read_positions(wire, count)
        return ticket, pages, self._tickets.open_range(ticket, pages)

    def _send(self, wire: Wire, ticket: bytes, pages: list[int], leased: Leased) -> None:
        wire.deadline = time.monotonic() + self._timeout_s
        try:
            wire.write(b"\1")
            checksum = stream.send_pages(wire, *leased)
        except BaseException:
            self._tickets.end(ticket)  # its reader has gone, or has given up on us
            raise
        wire.write(checksum + bytes([self._tickets.close_range(ticket, pages)]))
