"""For an engine that cannot map one of its shard's media: the shard copies, through their socket.

    engine: a `REQUEST`, each extent's offset and size; a write's bytes
    shard:  a read's bytes; 1

It may touch any extent, as it could through a mapping, and its leases say which count.
"""

import socket
import struct
import threading
from collections.abc import Sequence

from kvcluster.errors import UnavailableError, one_line
from kvcluster.memory.extents import Extent
from kvcluster.memory.medium import Medium
from kvcluster.rpc.sockets import hang_up, receive_exactly, receive_into

REQUEST = struct.Struct("<BbI")
"""The operation, the medium's number, and the number of extents."""
READ, WRITE, MAP = range(3)
_EXTENT = struct.Struct("<QQ")
_MAX_EXTENTS = 1 << 20


def serve_copy(sock: socket.socket, medium: Medium, operation: int, count: int) -> None:
    """Raises `OSError` if the engine has hung up, and writes nothing after that."""
    if operation not in (READ, WRITE) or count > _MAX_EXTENTS:
        raise ConnectionError("the request is malformed")
    listed = receive_exactly(sock, count * _EXTENT.size)
    extents = [Extent(*each) for each in _EXTENT.iter_unpack(listed)]
    if any(offset + size > medium.num_bytes for offset, size in extents):
        raise ConnectionError("an extent lies outside the medium")
    with (medium.writable if operation == WRITE else medium.readable)(extents) as views:
        for view in views:
            if operation == WRITE:
                receive_into(sock, view)
            else:
                sock.sendall(view)
    sock.sendall(b"\1")


class RelayLine:
    """The socket that all of one session's relays share."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.lock = threading.Lock()
        self.is_broken = False
        """The shard may still finish a write, so no lease may be given back. The hang-up ends
        them all, once it has."""


class Relay:
    def __init__(self, line: RelayLine, number: int) -> None:
        self._line = line
        self._number = number

    def move(self, extents: Sequence[Extent], views: Sequence[memoryview], to_pool: bool) -> None:
        line = self._line
        with line.lock:
            if line.is_broken:
                raise UnavailableError("an earlier copy through the shard failed")
            try:
                self._exchange(extents, views, to_pool)
            except BaseException as error:
                line.is_broken = True
                hang_up(line.socket)
                if isinstance(error, OSError):
                    message = f"a copy through the shard failed: {one_line(error)}"
                    raise UnavailableError(message) from None
                raise

    def _exchange(
        self, extents: Sequence[Extent], views: Sequence[memoryview], to_pool: bool
    ) -> None:
        sock, listed = self._line.socket, b"".join(_EXTENT.pack(*each) for each in extents)
        sock.sendall(REQUEST.pack(WRITE if to_pool else READ, self._number, len(extents)) + listed)
        for view in views:
            if to_pool:
                sock.sendall(view)
            else:
                receive_into(sock, view)
        receive_exactly(sock, 1)
