"""Whole buffers over one TCP connection."""

import socket
import struct
import time
from collections.abc import Callable


class Wire:
    """Whole buffers by a deadline.

    The socket blocks, with the kernel's timeouts and not Python's, so that a batch takes one
    system call and one release of the GIL.
    """

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket = sock
        self.deadline = deadline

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
            left_us = int((self.deadline - time.monotonic()) * 1e6)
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
