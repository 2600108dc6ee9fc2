"""For an engine that cannot map its shard's pool: the shard copies, through their connection.

    engine: whether it writes, the number of ranges, each offset and size; a write's bytes
    shard:  a read's bytes; 1

It may touch any range, as it could through a mapping, and its leases say which count.
"""

import socket
import struct
import threading
from collections.abc import Sequence

from kvcluster.errors import UnavailableError, one_line
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import Extent, batches
from kvcluster.memory.host import HostMemory
from kvcluster.rpc.sockets import hang_up, receive_exactly, receive_into

_HEADER = struct.Struct("<?H")
_RANGE = struct.Struct("<QQ")
_BATCH_BYTES = 4 << 20
_BATCH_RANGES = 4096


def serve_relay(sock: socket.socket, memory: HostMemory | DeviceMemory) -> None:
    """Raises `OSError` once the engine has hung up, and writes nothing after that."""
    while True:
        writes, count = _HEADER.unpack(receive_exactly(sock, _HEADER.size))
        listed = receive_exactly(sock, count * _RANGE.size)
        ranges = [Extent(*each) for each in _RANGE.iter_unpack(listed)]
        if any(offset + size > memory.num_bytes for offset, size in ranges):
            raise ConnectionError("a range lies outside the pool")
        with (memory.writable if writes else memory.readable)(ranges) as views:
            for view in views:
                if writes:
                    receive_into(sock, view)
                else:
                    sock.sendall(view)
        sock.sendall(b"\1")


class Relay:
    def __init__(self, sock: socket.socket) -> None:
        self.is_broken = False
        """The shard may still finish a write, so no lease may be given back: the hang-up ends
        them all, once it has."""
        self._socket = sock
        self._lock = threading.Lock()

    def move(self, ranges: Sequence[Extent], views: Sequence[memoryview], to_pool: bool) -> None:
        for batch in batches(ranges, _BATCH_BYTES, _BATCH_RANGES):
            with self._lock:
                if self.is_broken:
                    raise UnavailableError("an earlier copy through the shard failed")
                try:
                    self._exchange(ranges[batch], views[batch], to_pool)
                except BaseException as error:
                    self.is_broken = True
                    hang_up(self._socket)
                    if isinstance(error, OSError):
                        message = f"a copy through the shard failed: {one_line(error)}"
                        raise UnavailableError(message) from None
                    raise

    def _exchange(
        self, ranges: Sequence[Extent], views: Sequence[memoryview], to_pool: bool
    ) -> None:
        listed = b"".join(_RANGE.pack(*each) for each in ranges)
        self._socket.sendall(_HEADER.pack(to_pool, len(ranges)) + listed)
        for view in views:
            if to_pool:
                self._socket.sendall(view)
            else:
                receive_into(self._socket, view)
        receive_exactly(self._socket, 1)
